"""Random heads for a tiny model, and what training makes of them."""

import numpy as np
import torch

from forerun.core.protocols import Feed, Pass, StateNeeds
from forerun.drafting.network import Query
from forerun.heads.design import Design
from forerun.heads.files import TrainedHeads, write_heads
from forerun.heads.records import at_unit_rms
from forerun.models.checkpoint import Checkpoint
from forerun.runtime.networks import load_network
from forerun.train.batches import Batch
from forerun.train.objective import Objective

SPRIG = Design("sprig", width=40)
DESIGNS = [
    SPRIG,
    Design("sprig", width=48, taps=(1, 0)),
    Design("medusa"),
    Design("clover"),
    Design("clover2"),
    Design("clover2", depth=1),
    Design("clover", without=("attention-decoder",)),
    Design("clover", without=("regressive-connection",)),
    Design("clover", depth=4, without=("augmenting-block",)),
]


def label(design):
    return "-".join([design.architecture, str(design.depth), *design.without, *map(str, design.taps or ())])


def random_heads(checkpoint, design, size=261):
    """An Objective in which no weight is zero or one, so that every part shows in the result."""
    torch.manual_seed(1)
    objective = Objective(checkpoint, design, torch.rand(checkpoint.config.vocab_size), size).eval()
    for weight in objective.head.weights().values():
        is_matrix = weight.dim() == 2
        values = torch.randn_like(weight) * weight.shape[1] ** -0.5 if is_matrix else 0.5 + torch.rand_like(weight)
        weight.data = values.half().float()
    return objective


def save_heads(folder, checkpoint, objective):
    folder.mkdir(exist_ok=True, parents=True)
    weights = {name: weight.detach().numpy() for name, weight in objective.head.weights().items()}
    write_heads(folder, checkpoint, objective.design, weights, objective.vocabulary.numpy())
    return TrainedHeads(folder)


def sprig_for(model, folder):
    save_heads(folder, Checkpoint(model), random_heads(Checkpoint(model), SPRIG, 200))
    return folder


def network_of(backend, heads):
    return load_network(backend, heads, False)


def states_of(backend, tokens, taps=()):
    work = Pass([Feed.chain(backend.open(), list(tokens), 0)], StateNeeds(taps, every_node=True))
    return backend.forward(work).states.of(taps)


def follow(backend, network, request, cache):
    """Shows the network the model's states, up to the request's last token but one."""
    tokens = request.tokens[cache.length : -1]
    states = backend.forward(Pass([Feed.chain(cache, tokens, 1)], network.needs([request]))).states
    backend.commit(cache, list(range(len(tokens))))
    network.observe_states(request, states._replace(cache=cache), len(request.tokens) - 1)


def assert_ranks_paths(backend, network, request, probabilities, cache=None, deepest=3):
    """Over two steps. `probabilities` takes a text and a path of draft tokens."""
    cache, rounds = cache or backend.open(), [([-1], [[]]), ([0, 0], [[5], [9]]), ([2, 1], [[9, 3], [5, 8]])]
    rounds += [([depth + 1], [[5, 8, *range(20, 18 + depth)]]) for depth in range(3, deepest)]
    for _ in range(2):
        follow(backend, network, request, cache)
        for parents, paths in rounds:
            top = network.rank([Query(request, parents, [(request.tokens + path)[-1] for path in paths])])
            for tokens, found, path in zip(*top, paths, strict=True):
                wanted = probabilities(request.tokens, path)
                both = [np.sort(wanted)[:-9:-1], wanted[tokens] * (found > 0)]
                np.testing.assert_allclose([found] * 2, both, atol=1e-4)
        request.tokens += [9, 3]


@torch.no_grad()
def logits_in_training(objective, backend, text, path=()):
    """Of the token after a text and then a path of draft tokens."""
    spec = objective.head.spec
    states = torch.tensor(at_unit_rms(states_of(backend, text[:-1], spec.taps), spec.model_width))
    rows = [len(states)] * spec.attends, states, torch.tensor(text[1:]), torch.tensor([len(states) - 1])
    batch = Batch(*rows, torch.tensor([text[-1], *path])[:, None], *[None] * 4)
    return (objective.outputs(batch, [1] * (1 + len(path)))[-1] @ objective.lm_head.T)[0]


def probabilities_in_training(objective, backend, text, path=()):
    return logits_in_training(objective, backend, text, path).softmax(0).numpy()


def assert_ranks(tokens, probabilities, expected, atol=1e-3):
    np.testing.assert_allclose([probabilities] * 2, [np.sort(expected)[:-9:-1], expected[tokens]], atol=atol)
