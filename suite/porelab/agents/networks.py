"""The agents' actor, critic and attention networks. Equation numbers refer to the attention-SAC paper."""

from itertools import pairwise

import torch
from torch import Tensor, nn

STATE_SIZE = ACTION_SIZE = 3
EMBEDDING_SIZE, HEAD_COUNT = 64, 4
HIDDEN_SIZES = (256, 256)


def build_mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Return linear layers with the given `sizes`, with `activation` after all but the last."""
    layers = [
        layer
        for input_size, output_size in pairwise(sizes)
        for layer in (nn.Linear(input_size, output_size), activation())
    ]
    return nn.Sequential(*layers[:-1])


class Attention(nn.Module):
    """The attention extractor of equations 4 to 8, with one token per state feature.

    `one_token` selects the single token of the published equations. The softmax is then always 1, so queries and keys
    receive no gradient and the module is affine.
    """

    def __init__(self, one_token: bool = False) -> None:
        super().__init__()
        self.one_token = one_token
        self.weight = nn.Parameter(
            torch.empty(STATE_SIZE, EMBEDDING_SIZE).uniform_(-1, 1) / (STATE_SIZE**0.5 if one_token else 1)
        )
        self.bias = nn.Parameter(
            torch.empty(1 if one_token else STATE_SIZE, EMBEDDING_SIZE).uniform_(-1, 1) / STATE_SIZE**0.5
        )
        self.project = nn.Linear(EMBEDDING_SIZE, 3 * EMBEDDING_SIZE)
        self.merge = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.out = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)

    def embed_tokens(self, states: Tensor) -> Tensor:
        """Return the tokens of `states`, with shape (batch, token count, `EMBEDDING_SIZE`)."""
        embeddings = states[:, :, None] * self.weight
        return (embeddings.sum(1, keepdim=True) if self.one_token else embeddings) + self.bias

    def forward(self, states: Tensor) -> Tensor:
        queries, keys, values = self.project(self.embed_tokens(states)).unflatten(2, (3, HEAD_COUNT, -1)).unbind(2)
        # Elementwise products and sums, because a batched matrix product of 3x3 blocks is mostly overhead.
        weights = ((queries[:, :, None] * keys[:, None]).sum(-1) / (EMBEDDING_SIZE / HEAD_COUNT) ** 0.5).softmax(2)
        # Averaging the tokens before the two linear layers is equivalent to averaging after them, and cheaper.
        features: Tensor = self.out(self.merge((weights.mean(1)[..., None] * values).sum(1).flatten(1)))
        return features


def build_extractor(extractor_kind: str | None) -> tuple[nn.Module, int]:
    """Return the feature extractor for `extractor_kind`, and its output size.

    The kinds are None (identity), "attention", "one-token" and "mlp", which matches the parameter count of "attention".
    """
    if extractor_kind is None:
        return nn.Identity(), STATE_SIZE
    if extractor_kind == "mlp":
        attention_parameter_count = sum(parameter.numel() for parameter in Attention().parameters())
        hidden_size = round((attention_parameter_count - EMBEDDING_SIZE) / (STATE_SIZE + 1 + EMBEDDING_SIZE))
        return build_mlp(STATE_SIZE, hidden_size, EMBEDDING_SIZE), EMBEDDING_SIZE
    return Attention(one_token=extractor_kind == "one-token"), EMBEDDING_SIZE


def build_actor(output_size: int, extractor_kind: str | None = None) -> nn.Sequential:
    """Return the extractor for `extractor_kind` followed by an MLP with `output_size` outputs."""
    extractor, feature_count = build_extractor(extractor_kind)
    return nn.Sequential(extractor, build_mlp(feature_count, *HIDDEN_SIZES, output_size))


class Critic(nn.Module):
    """A Q-function that extracts features from the state and concatenates the action."""

    def __init__(self, extractor_kind: str | None = None) -> None:
        super().__init__()
        self.features, feature_count = build_extractor(extractor_kind)
        self.value = build_mlp(feature_count + ACTION_SIZE, *HIDDEN_SIZES, 1)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        values: Tensor = self.value(torch.cat([self.features(states), actions], 1))
        return values[:, 0]


class TwinCritics(nn.ModuleList):
    """Two critics that share no parameters, for clipped double Q-learning."""

    def __init__(self, extractor_kind: str | None = None) -> None:
        super().__init__([Critic(extractor_kind), Critic(extractor_kind)])

    def compute_min_value(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the lower of the two Q-values for each row of `states` and `actions`."""
        return torch.minimum(*(critic(states, actions) for critic in self))

    def compute_squared_error(self, states: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of both critics' mean squared errors against `targets`."""
        first_error, second_error = ((critic(states, actions) - targets).square().mean() for critic in self)
        return first_error + second_error  # type: ignore[no-any-return]
