"""Acting at a chosen moment of a call, so that a rare race can be had on every run."""

import _thread
import dis
import signal
import sys

import vecprep

# Python delivers signals, and switches threads, only in these instructions.
_OPEN = {code for name, code in dis.opmap.items() if name.startswith("CALL") or "BACKWARD" in name}


def at_moment(moment, action, call):
    """Run `call`, and `action(SIGINT)` before vecprep's moment-th such instruction; count them."""
    count = 0
    # Run by a subscript, since after a call a signal would arrive in `watch` itself.
    trigger = type("Trigger", (), {"__getitem__": staticmethod(action)})()

    def enter(frame, event, arg):
        frame.f_trace_opcodes = frame.f_code.co_filename.startswith(vecprep.__path__[0])
        return watch if frame.f_trace_opcodes else None

    def watch(frame, event, arg):
        nonlocal count
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _OPEN:
            count += 1
            if count - 1 == moment:
                sys.settrace(None)
                trigger[signal.SIGINT]
        return watch

    sys.settrace(enter)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


def interrupted(moment, call):
    """Run `call` with a real SIGINT on its way from that moment on."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        at_moment(moment, _thread.interrupt_main, call)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGINT, handler)
