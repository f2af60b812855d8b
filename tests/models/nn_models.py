"""Tiny architectures of kinds that transformers lacks, written with torch.nn."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .example import Example


class PackedTagger(nn.Module):
    """A bidirectional LSTM over rows of different lengths."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, tokens: Tensor, lengths: list[int]) -> Tensor:
        packed = pack_padded_sequence(self.embedding(tokens), lengths, True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


class SpeechRecognizer(nn.Module):
    """A spectrogram, a convolution and a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))
        self.features = nn.Sequential(nn.Conv1d(9, 8, 3, 2), nn.BatchNorm1d(8), nn.Hardswish())
        self.gru = nn.GRU(8, 6)

    def forward(self, waveform: Tensor) -> Tensor:
        spectrum = torch.stft(waveform, 16, 8, window=self.window, return_complex=True)
        return self.gru(self.features(spectrum.abs().log1p()).permute(2, 0, 1))[0].log_softmax(-1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([self._block(3, 4), self._block(4, 8)])
        self.middle = self._block(8, 8)
        self.up = nn.ModuleList([nn.ConvTranspose2d(8, 8, 2, 2), nn.Upsample(None, 2, "bilinear")])
        self.merge = nn.ModuleList([self._block(16, 4), self._block(8, 4)])

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
        return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return x


class Recommender(nn.Module):
    """DLRM: pooled embeddings and dense features meet in pairwise dot products."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(20, 8, mode=m) for m in ("sum", "mean", "max"))
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(8 + 6, 1), nn.Sigmoid())

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(ids, offsets) for bag in self.bags)], 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=dense.device)
        return self.top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1))


class GraphAttention(nn.Module):
    """Messages along edges, weighted by a softmax over the edges into each node."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(6, 8)
        self.score = nn.Linear(16, 1)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        x = self.project(nodes)
        scores = F.leaky_relu(self.score(torch.cat([x[source], x[target]], 1)), 0.2).squeeze(1)
        zeros = scores.new_zeros(len(x))
        peaks = zeros.scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / zeros.scatter_add(0, target, weights)[target]
        return F.elu(x.index_add(0, target, weights[:, None] * x.index_select(0, source)))


def _transformer() -> Example:
    model = nn.Transformer(16, 2, 1, 1, 24, dropout=0.0, batch_first=True)
    inputs = {
        "src": torch.randn(2, 6, 16),
        "tgt": torch.randn(2, 5, 16),
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5),
        "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4]]),
    }
    return Example(model, inputs)


def _video() -> Example:
    model = nn.Sequential(
        *(nn.Conv3d(3, 4, 3, padding=1), nn.BatchNorm3d(4), nn.PReLU(4), nn.MaxPool3d(2)),
        *(nn.Conv3d(4, 4, 3, padding=1, groups=4), nn.InstanceNorm3d(4, affine=True), nn.Mish()),
        *(nn.AdaptiveAvgPool3d((1, 3, 3)), nn.Flatten(), nn.Linear(36, 3)),
    )
    return Example(model, {"input": torch.randn(2, 3, 4, 8, 8)})


def _recommender() -> Example:
    bags = {"ids": torch.randint(20, (9,)), "offsets": torch.tensor([0, 2, 2, 6])}
    return Example(Recommender(), {"dense": torch.randn(4, 5), **bags})


MODELS: dict[str, Callable[[], Example]] = {
    "dlrm": _recommender,
    "graph_attention": lambda: Example(
        GraphAttention(), {"nodes": torch.randn(7, 6), "edges": torch.randint(7, (2, 20))}
    ),
    "gru_speech": lambda: Example(SpeechRecognizer(), {"waveform": torch.randn(2, 80)}),
    "packed_lstm": lambda: Example(
        PackedTagger(), {"tokens": torch.randint(20, (3, 5)), "lengths": [3, 5, 2]}
    ),
    "transformer": _transformer,
    "unet": lambda: Example(UNet(), {"x": torch.randn(2, 3, 16, 16)}),
    "video": _video,
}
