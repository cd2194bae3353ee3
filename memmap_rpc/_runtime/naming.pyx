"""Naming the function of a call, for errors, `stats` and the profiler."""

from types import FunctionType

# These run another function. For each, the position of the argument that stands for that one.
cdef dict RUNNERS = {
    "_local_invoke": 1, "_local_invoke_async_execution": 1, "run_builtin": 0, "run_script": 0,
    "run_part": 0,
}


cpdef str name_of(func, args):
    if type(func) is FunctionType and (position := RUNNERS.get(func.__name__)) is not None:
        if func.__module__.startswith(("memmap_rpc.", "torch.")):
            func = args[position]
    if type(func) is FunctionType:
        return func.__qualname__
    if type(func) is tuple:  # A module and a name.
        return func[1]
    if type(func) is str:
        return func
    func = getattr(func, "func", func)  # functools.partial
    return str(getattr(func, "__qualname__", type(func).__qualname__))
