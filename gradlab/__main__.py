import os
import sys

if not sys.flags.safe_path:
    sys.path[0] = os.devnull  # the working folder, whose files may be named like modules

from gradlab._cli.main import main

sys.exit(main())
