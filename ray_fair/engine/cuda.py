"""Check whether torch can compute on this process's GPU."""

import warnings


def find_cuda_problem() -> str | None:
    """Return why torch cannot use a GPU in this process, or None if it can.

    `torch.cuda.is_available()` is also true for a GPU whose architecture the installed build has
    no kernels for, so this launches a kernel.
    """
    import torch

    name = f"torch {torch.__version__}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            if not torch.backends.cuda.is_built():
                return f"{name} was built without CUDA"
            # torch reports an outdated driver as a warning.
            details = f" ({_get_first_line(caught[0].message)})" if caught else ""
            return f"{name} finds no CUDA device{details}"
        try:
            torch.ones(1, device="cuda").add(1).item()
        except RuntimeError as error:
            return f"{name} cannot run a kernel on the GPU ({_get_first_line(error)})"
    return None


def _get_first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]
