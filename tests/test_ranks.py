"""A replica of several ranks: real processes, on gloo."""

import torch


def _collectives(ranks):
    team = ranks.ulysses
    gathered, own = torch.empty(2), torch.tensor([float(team.rank)])
    team.all_gather(gathered, own)
    return gathered.tolist(), team.each(team.rank), ranks.degrees, ranks.weights.size, team.calls


def test_teams(two_ranks):
    expected = [0, 1], [0, 1], {"ulysses_degree": 2}, 2, 2
    assert two_ranks.run(_collectives, ulysses=2) == [expected] * 2
