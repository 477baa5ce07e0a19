"""The TTT loss of the dense head."""

import torch

from tests.references.dense_head import dense_logits

STEPS = 3
ALPHA = torch.tensor([0.5, 0.3, 0.1])


def dense_loss(head, lm_head, features, settings):
    """Sample by sample and row by row, straight from the definitions. Also the labels at each step."""
    terms = [[] for _ in range(STEPS)]
    for item in features:
        mask = item.sample.mask
        logits = dense_logits(head, item.sample.tokens, item.aux, STEPS)
        final = dict(zip(item.sample.label_positions, item.final, strict=True))
        for step in range(STEPS):
            for row in range(len(mask) - 2 - step):
                if not mask[row + 1 : row + 3 + step].all():
                    continue
                whole = (final[row + 1 + step] @ lm_head.T).softmax(-1)
                p, q = whole[head.vocabulary], logits[step, row].softmax(-1)
                kl = (p / p.sum() * (p / p.sum() / q).log()).sum()
                alpha, mix = torch.minimum(p, q).sum(), torch.exp(-3 * ALPHA[step])
                loss = {
                    "kl": kl,
                    "lk_likelihood": -alpha.log(),
                    "lk_hybrid": mix * kl + (1 - mix) * (1 - alpha),
                }
                weight = {"renormalize": 1, "drop": whole.argmax() in head.vocabulary, "weight": p.sum()}
                terms[step].append(loss[settings.loss] * weight[settings.outside_vocabulary])
    return sum(0.8**step * torch.stack(terms[step]).mean() for step in range(STEPS)), list(map(len, terms))
