import numpy as np

from batchgen.store.arrays import ArrayStore


def test_arrays_that_are_damaged_while_in_use_are_computed_again(tmp_path):
    keys, computed = [bytes([number + 1]) * 16 for number in range(6)], []

    def get(store, wanted):
        def compute(positions):
            computed.extend(wanted[each][0] for each in positions)
            return np.array([[wanted[each][0]] * 2 for each in positions])

        return store.get(wanted, compute)[:, 0].tolist()

    store = ArrayStore([tmp_path], np.int16, 2)
    assert get(store, keys) == computed == [1, 2, 3, 4, 5, 6]
    sorted(tmp_path.iterdir())[1].write_bytes(b"damaged")
    assert get(store, keys[::-1]) == [6, 5, 4, 3, 2, 1] and computed[6:] == [4, 3]
    assert get(ArrayStore([tmp_path], np.int16, 2), keys[2:]) == [3, 4, 5, 6] and len(computed) == 8
