"""A large draw from each random entry, to compare with the CPU's by distribution."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SIZE = 16384


def _like(x: Tensor) -> dict:
    return {"dtype": x.dtype, "device": x.device}


def _ramp(x: Tensor, length: int) -> Tensor:
    return torch.arange(length).to(x.dtype).to(x.device)


def _channels(x: Tensor, rank: int) -> Tensor:
    return x.view(128, -1, *[1] * (rank - 2))


def _attention(x: Tensor) -> Tensor:
    x = x.view(-1, 1, 4, 1)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def _fractional_pool(pool: Callable[..., Tensor], rank: int) -> Callable[[Tensor], Tensor]:
    """The maxima of a ramp show where the windows fell, in each plane anew."""

    def draw(x: Tensor) -> Tensor:
        planes = _ramp(x, 9).expand(1, 2048, *[2] * (rank - 1), 9)
        return pool(planes, (*[1] * (rank - 1), 2), (*[1] * (rank - 1), 4))

    return draw


# Each function takes a tensor of SIZE ones, which it may overwrite.
DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "cauchy": lambda x: x.cauchy_(1.0, 2.0),
    "exponential": lambda x: x.exponential_(2.0),
    "geometric": lambda x: x.geometric_(0.3),
    "log_normal": lambda x: x.log_normal_(0.5, 0.75),
    "multinomial": lambda x: torch.multinomial(_ramp(x, 5).expand(SIZE // 2, 5), 2),
    "nn.functional.alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "nn.functional.dropout": lambda x: F.dropout(x, 0.3),
    "nn.functional.dropout2d": lambda x: F.dropout2d(_channels(x, 4), 0.3),
    "nn.functional.dropout3d": lambda x: F.dropout3d(_channels(x, 5), 0.3),
    "nn.functional.feature_alpha_dropout.with_train": lambda x: F.feature_alpha_dropout(
        _channels(x, 4), 0.3, True
    ),
    "nn.functional.fractional_max_pool2d": _fractional_pool(F.fractional_max_pool2d, 2),
    "nn.functional.fractional_max_pool3d": _fractional_pool(F.fractional_max_pool3d, 3),
    "nn.functional.rrelu": lambda x: F.rrelu(-x, 0.1, 0.6, True),
    "nn.functional.scaled_dot_product_attention": _attention,
    "normal": lambda x: torch.normal(x, x * 2),
    "normal.in_place": lambda x: x.normal_(1.0, 2.0),
    "normal.number_mean": lambda x: torch.normal(1.0, x * 2),
    "rand_like": torch.rand_like,
    "randint": lambda x: torch.randint(-3, 7, x.shape, **_like(x)),
    "randint_like": lambda x: torch.randint_like(x, -3, 7),
    "randn": lambda x: torch.randn(x.shape, **_like(x)),
    "randn_like": torch.randn_like,
    "uniform": lambda x: x.uniform_(-1.0, 3.0),
}
