"""Every Python that a checked script starts finds this first, and then the one that it hides.

That Python may be of any age, and may not have gradlab.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]


def _make_follower(folder, forked):  # type: ignore[no-untyped-def]
    import gradlab

    if not os.path.samefile(gradlab.__path__[0], os.path.dirname(os.path.dirname(_here))):
        raise ImportError("it has another copy of gradlab")
    from gradlab._launch.follower import ChildFollower

    return ChildFollower(folder, forked)


try:
    from importlib import util

    # By its path, so that a process which never imports torch loads nothing else of gradlab's.
    _file = os.path.join(os.path.dirname(_here), "inheritance.py")
    _spec = util.spec_from_file_location("gradlab._launch.inheritance", _file)
    assert _spec is not None
    assert _spec.loader is not None
    _module = sys.modules[_spec.name] = util.module_from_spec(_spec)
    _spec.loader.exec_module(_module)
    _module.start_in_new_python(_make_follower)
except Exception:  # the process must run all the same
    pass

_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")  # if there is no other, `site` expects the ImportError
