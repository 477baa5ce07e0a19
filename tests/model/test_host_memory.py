"""Host memory that is lent out, and used again only when no view of it is alive."""

import numpy as np
import torch

from eagle3_mla.model.host_memory import HostArena


def test_a_place_is_lent_again_only_when_its_last_view_is_gone():
    arena = HostArena(4096)
    view = arena.empty((16, 16), torch.float32)
    address = view.data_ptr()
    for derive in (lambda tensor: tensor[3:4].T, torch.Tensor.numpy, torch.from_numpy, torch.Tensor.detach):
        view = derive(view)
        assert arena.take(1024).data_ptr() == address + 1024
    del view
    assert arena.take(1024).data_ptr() == address


def test_live_pieces_never_overlap_even_when_more_is_taken_than_fits():
    rng, arena, live = np.random.default_rng(0), HostArena(10_000), {}
    base, inside = arena.take(1).data_ptr(), []
    for number in range(250):
        live[number] = arena.take(int(rng.integers(0, 2000))).fill_(number)
        inside.append(0 <= live[number].data_ptr() - base <= 10_000 - len(live[number]))
        assert not inside[-1] or live[number].data_ptr() % 256 == 0
        if len(live) > 9:
            del live[rng.choice(list(live))]
        assert all((piece == key).all() for key, piece in live.items())
    assert 150 < sum(inside) < 250


def test_a_piece_outlives_its_arena():
    piece = HostArena(1 << 20).take(1 << 20).fill_(7)
    HostArena(1 << 20).take(1 << 20).zero_()
    assert (piece == 7).all()
