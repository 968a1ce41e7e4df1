from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from moedist.train.channel import _name_attempt


def test_each_start_agrees_on_a_new_name_although_the_store_keeps_the_last_one_s_keys():
    store, names = dist.HashStore(), []
    for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2)):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(lambda rank: _name_attempt(store, rank, 3), order))
        names.append(name)
    assert len(set(names)) == 3
