"""The training loop's own events, as plain records."""

from gradlab._trace.events import Backward, Clip, Step, Unscale, ZeroGrad
from gradlab._trace.record import Record


def timeline(record: Record) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for event in record.events:
        effective, note = True, None
        match event:
            case Backward():
                effective = event.error is None
                note = event.error or ("micro-step" if event.micro_step else None)
            case Step():
                effective, note = event.effective, event.skipped
            case ZeroGrad():
                effective, note = event.effective, None if event.effective else "accumulating"
            case Clip() | Unscale():
                pass
            case _:
                continue
        site = None if event.site is None else record.sites[event.site]
        rows.append(
            {
                "step": event.step,
                "event": event.__struct_config__.tag,
                "effective": effective,
                "note": note,
                "file": site and site.file,
                "line": site and site.line,
            }
        )
    return rows
