"""Whether a call runs under `torch.func` or forward-mode autodiff."""

from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """If so, `requires_grad` says nothing of outer levels, or of a tangent."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
