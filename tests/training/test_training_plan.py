"""The batches and the validation split of a training run."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from caabench.data.arrays import ArrayDataset
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.training.plan import TrainingPlan, split_dataset


@given(st.integers(8, 60), st.integers(2, 6), st.integers(1, 2), st.integers(0, 40))
def test_epoch_has_no_duplicates_and_no_validation_images(size, batch_size, count, first_step):
    dataset = ArrayDataset(np.zeros((size, 1, 1, 3), np.uint8), np.zeros(size))
    ids, validation_ids = split_dataset(dataset, 2)
    plan = TrainingPlan(dataset, ids, batch_size, 0, 1, None)

    def collect_ids(start_index, steps):
        streams = [plan.iterate_batches(start_index, WorkerGroup(rank, count)) for rank in range(count)]
        return [int(i) for _ in range(steps) for stream in streams for i in next(stream)[0]]

    epoch = collect_ids(0, plan.steps_per_epoch)
    assert len(set(epoch)) == len(epoch) > len(ids) - batch_size
    assert not set(epoch) & set(validation_ids)
    assert collect_ids(first_step, 1) == collect_ids(0, first_step + 1)[-batch_size:]
