"""The equations on dense float64 matrices, sharing no code with the product. Numbers are the MCCR paper's."""

import numpy as np
import torch
from torch.nn import functional

SIDES = ("user", "item")


def adjacency(rows, views, users, items):
    """[views, users, items]: 1 where a rating is at or above the middle of 1 to 5."""
    liked = torch.zeros(len(views), users, items, dtype=torch.float64)
    for view, name in enumerate(views):
        likes = rows[rows[name] >= 3]
        liked[view, likes.user.tolist(), likes.item.tolist()] = 1
    return liked


def row_means(matrix):
    return matrix / matrix.sum(-1, keepdim=True).clamp(min=1)


def symmetric(matrix):
    return matrix / (matrix.sum(-1, keepdim=True).clamp(min=1) * matrix.sum(-2, keepdim=True).clamp(min=1)).sqrt()


def distribution(liked):
    """Equation 4, [users, criteria]."""
    counts = liked.sum(2)
    return functional.leaky_relu(counts[1:] / counts[0].clamp(min=1)).softmax(0).T


def mccr(weights, liked, layers, attention=True, mlp=False):
    """Equations 6 to 9: by side, [views, nodes, d], with e_v in the place of view 0."""
    means = {"user": row_means(liked), "item": row_means(liked.mT)}
    whole = {side: [weights[f"tables.{side}_global"]] for side in SIDES}
    local = {side: [torch.stack([weights[f"tables.{side}_view{k}"] for k in range(len(liked))])] for side in SIDES}
    for layer in range(layers):
        for side, other in (SIDES, SIDES[::-1]):
            neighbours = local[side][layer] if mlp else means[side] @ local[other][layer]
            h = (whole[side][layer] + neighbours @ weights["transforms"][layer].T).relu()
            logits = torch.zeros(h[1:].shape[:2], dtype=h.dtype)
            if attention and len(liked) > 2:
                w1, w2 = weights["attention"][layer]
                logits = ((h[1:] @ w1.T) * (h[0] @ w2.T)).sum(2).sigmoid()
            local[side].append(h)
            whole[side].append((h[0] + (logits.softmax(0)[:, :, None] * h[1:]).sum(0)).relu())
    return {
        side: torch.cat([torch.stack(whole[side]).mean(0)[None], torch.stack(local[side]).mean(0)[1:]])
        for side in SIDES
    }


def contrastive(whole, view, tau):
    """Equation 13, for each node."""
    lengths = whole.norm(dim=1)[:, None] * view.norm(dim=1)
    similarity = (whole @ view.T / lengths / tau).exp()
    return -(similarity.diagonal() / similarity.sum(1)).log()


def light_gcn(users, items, liked, layers):
    """The users' vectors, then the items'."""
    states = [torch.cat([users, items])]
    for _ in range(layers):
        states.append(bipartite(liked) @ states[-1])
    return torch.stack(states).mean(0)


def ngcf(users, items, liked, transforms):
    states = [torch.cat([users, items])]
    for w1, w2 in transforms:
        e = states[-1]
        m = bipartite(liked) @ e
        states.append(functional.leaky_relu((e + m) @ w1.T + (e * m) @ w2.T, 0.2))
    return torch.cat(states, dim=1)


def cpa_lgc(weights, liked, layers):
    """The users' vectors, then those of every item's node in view 0, in view 1 and so on."""
    views, _, items = liked.shape
    graph = bipartite(torch.cat(list(liked), dim=1))
    first = [weights["tables.user_global"], *(weights[f"tables.item_view{k}"] for k in range(views))]
    second = [weights["tables.user_preference"], weights["prototypes"].repeat_interleave(items, 0)]
    total = 0
    for stream in (first, second):
        states = [functional.normalize(torch.cat(stream))]
        for _ in range(layers):
            states.append(functional.normalize(graph @ states[-1]))
        total = total + functional.normalize(torch.stack(states).mean(0))
    return total


def bipartite(liked):
    """D^-1/2 A D^-1/2 over users and then items."""
    users, items = liked.shape
    matrix = torch.zeros(users + items, users + items, dtype=liked.dtype)
    matrix[:users, users:], matrix[users:, :users] = liked, liked.T
    return symmetric(matrix)


def ease(liked, l2):
    """B, from likes [users, items]; `l2` is a number, or one per item."""
    inverse = np.linalg.inv(liked.T @ liked + l2 * np.eye(liked.shape[1]))
    return np.eye(len(inverse)) - inverse / inverse.diagonal()
