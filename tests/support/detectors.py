"""A stand-in for torchvision's suppression, and the ways in which detectors are written."""

from importlib.util import find_spec

import torch

if find_spec("torchvision"):  # A second op of the same name would abort the process.
    import torchvision  # noqa: F401
else:

    @torch.library.custom_op("torchvision::nms", mutates_args=())
    def _greedy(dets: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
        too_near, kept = (overlaps(dets).double() > iou_threshold).numpy(), []
        for box in scores.argsort(descending=True, stable=True).tolist():
            kept += [] if too_near[box, kept].any() else [box]
        return torch.tensor(kept, dtype=torch.int64)

    @_greedy.register_fake
    def _(dets, scores, iou_threshold):
        size = torch.library.get_ctx().create_unbacked_symint()  # torchvision uses this old call.
        return dets.new_empty(size, dtype=torch.int64)


nms = torch.ops.torchvision.nms


def overlaps(boxes):
    ends = torch.minimum(boxes[:, None, 2:], boxes[:, 2:])
    both = (ends - torch.maximum(boxes[:, None, :2], boxes[:, :2])).clamp(min=0).prod(-1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    return both / (areas[:, None] + areas - both)


def scene(passing, total=60, seed=0):
    """Boxes, and scores for three classes, of which `passing` boxes have one above 0.5."""
    random = torch.Generator().manual_seed(seed)
    corners, sides = (torch.rand(total, 2, generator=random) * 30 for _ in range(2))
    scores = torch.rand(total, 3, generator=random) / 2
    scores[torch.randperm(total, generator=random)[:passing], 0] += 0.5
    return torch.cat([corners, corners + sides + 10], 1), scores.roll(seed, 1)


def thresholded(boxes, scores):
    best, labels = scores.max(1)
    mask = best > 0.5
    boxes, best, labels = boxes[mask], best[mask], labels[mask]
    keep = nms(boxes, best, 0.6)
    return boxes[keep], best[keep], labels[keep]


def by_hand(boxes, scores):
    (rows,) = torch.where(scores.amax(1) >= 0.5)
    best, order = scores.amax(1)[rows].sort(descending=True)
    boxes = boxes.index_select(0, rows)[order]
    keep = ~(overlaps(boxes).triu(1) > 0.45).any(0)
    return boxes[keep], best[keep]


def with_shortcuts(boxes, scores):
    rows = torch.cat([boxes, scores], 1)[scores.amax(1) > 0.5]
    moved = torch.empty_like(rows[:, :4])
    moved[:, :2], moved[:, 2:] = rows[:, :2] - 1, rows[:, 2:4] + 1
    rows[:, :4] = moved
    if not rows.shape[0]:
        return torch.zeros(0, 6)
    places, labels = torch.where(rows[:, 4:] > 0.5)
    rows = torch.cat([rows[places, :4], rows[places, 4 + labels, None], labels[:, None].float()], 1)
    if len(rows) > 30000:
        rows = rows[rows[:, 4].argsort(descending=True)[:30000]]
    apart = rows[:, :4] + rows[:, 5:] * (rows[:, :4].max() + 1)
    return rows[nms(apart, rows[:, 4], 0.6)[:5]]


def class_by_class(boxes, scores):
    found = []
    for label in range(2):
        mask = scores[:, label] > 0.5
        best, order = scores[mask, label].topk(min(7, scores[mask, label].shape[0]))
        found.append((boxes[mask][order], best, torch.full_like(order, label)))
    boxes, best, labels = map(torch.cat, zip(*found, strict=True))
    keep = nms(boxes + labels[:, None] * 100, best, 0.5)[:10]
    return boxes[keep], best[keep], labels[keep]


def unthresholded(boxes, scores):
    return nms(boxes, scores[:, 0].mul(8).floor(), 0.3)


def only_selected(boxes, scores):
    mask = scores > 0.5
    if mask.any():
        return scores.masked_select(mask).argsort(), boxes[mask.nonzero()[:, 0]].sum(0)
    return torch.zeros(0, dtype=torch.int64), torch.zeros(4)


def by_columns(boxes, scores):
    """Several kernels that this needs mishandle a tensor without rows."""
    mask = scores.amax(1) > 0.5
    boxes, best = torch.stack(boxes[mask].unbind(1), 1), scores[mask].amax(1)
    boxes = boxes[best.argsort(descending=True)]
    if boxes.numel() == 0:
        return boxes, boxes
    return boxes[overlaps(boxes).triu(1).max(0)[0] < 0.5][1:], boxes[-2:]


def by_count(boxes, scores):
    best = scores.amax(1)
    return boxes[best.argsort(descending=True)[: (best > 0.5).sum()]]
