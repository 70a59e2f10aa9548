import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import parts
import pytest
from reference import assert_close

import cynn

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs MPI")
TWO_RANKS = MPIEXEC, "-n", "2"


def test_two_ranks_match_one_process(python, tmp_path):
    code = """
        import cynn, parts
        from cynn import mpi
        cynn.manual_seed(mpi.rank)
        trainer = mpi.distribute(parts.trainer(parts.mlp(cynn.Tanh()).astype("f8"), clip_norm=1))
        x, y = map(mpi.shard, parts.blobs(91))
        history = trainer.fit(x, y, epochs=3, batch_size=15, shuffle=False, sample_weight=1 + y)
        mpi.save(trainer.network, "net")
        print(f"{history['loss'][-1]!r} ", end="")
    """
    losses = [float(word) for word in python(code, *TWO_RANKS).split()]
    trainer, (x, y) = (
        parts.trainer(parts.mlp(cynn.Tanh()).astype("f8"), clip_norm=1),
        parts.blobs(91),
    )
    history = trainer.fit(
        x, y, epochs=3, batch_size=30, shuffle=False, sample_weight=1 + y, verbose=False
    )
    assert losses == pytest.approx([history["loss"][-1]] * 2, 1e-12)
    assert_close(cynn.load(tmp_path / "net").predict(x), trainer.network.predict(x), 1e-12)


def test_unequal_shards_stay_in_sync_and_only_root_prints(python, tmp_path):
    code = """
        import cynn, numpy as np, parts
        from cynn import mpi
        trainer = mpi.distribute(parts.trainer())
        x, y = parts.blobs(200 if mpi.rank else 17, mpi.rank)
        history = trainer.fit(
            x, y, epochs=50, batch_size=16, validation=(x, (y + 1) % 3), metrics="accuracy",
            patience=2, class_weight="balanced", checkpoint=f"checkpoint{mpi.rank}",
        )
        np.savez(f"rank{mpi.rank}", **history, **trainer.network.state())
    """
    process = python(code, *TWO_RANKS, check=False)
    assert process.returncode == 0 and process.stderr.count("epoch 1/50") == 1, process.stderr
    first, second = (dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in (0, 1))
    np.testing.assert_equal(first, second)
    assert len(first["loss"]) < 50 and [p.name for p in tmp_path.glob("check*")] == ["checkpoint0"]


@pytest.mark.parametrize("fault", ["x[3] = float('nan')", "raise OSError('x[3, 0]')"])
def test_error_on_one_rank_aborts_all_ranks(python, fault):
    code = f"""
        import parts
        from cynn import mpi
        trainer, (x, y) = mpi.distribute(parts.trainer()), parts.blobs()
        if mpi.rank == 1:
            {fault}
        trainer.fit(x, y, verbose=False)
    """
    process = python(code, *TWO_RANKS, check=False)
    assert process.returncode != 0 and "x[3, 0]" in process.stderr


@pytest.mark.parametrize(
    ("statement", "other_ranks", "message"),
    [
        ("sys.exit('no data')", "trainer.fit(x, y)", "no data"),
        ("raise SystemExit('no data')", "mpi.MPI.COMM_WORLD.Barrier()", "no data"),
        ("sys.exit()", "trainer.step(x, y)", "another rank exited"),
        ("trainer.fit(x, y, callbacks=lambda *_: sys.exit('bye'))", "trainer.fit(x, y)", "bye"),
        ("trainer.fit([(x, y), (x, y + 3)])", "trainer.fit([(x, y)] * 3)", "batch 1"),
    ],
)
def test_an_exit_on_one_rank_ends_all(python, statement, other_ranks, message):
    code = f"""
        import sys, parts
        from cynn import mpi
        trainer, (x, y) = mpi.distribute(parts.trainer()), parts.blobs()
        if mpi.rank == 1:
            {statement}
        else:
            {other_ranks}
    """
    process = python(code, *TWO_RANKS, check=False, MPIEXEC_TIMEOUT="120")
    assert process.returncode != 0 and message in process.stderr, process.stderr
    assert "timed out" not in (process.stdout + process.stderr).lower()


def test_a_successful_or_handled_exit_is_not_an_error(python):
    code = """
        import contextlib, sys, parts
        from cynn import mpi
        mpi.distribute(parts.trainer()).step(*parts.blobs())
        with contextlib.suppress(SystemExit):
            sys.exit(1)
        if mpi.rank == 1:
            sys.exit(0)
        print("finished")
    """
    assert python(code, *TWO_RANKS, MPIEXEC_TIMEOUT="120") == "finished\n"


def test_save_uses_the_trainers_communicator(python, tmp_path):
    code = """
        import os, parts, pytest
        from cynn import mpi
        with pytest.raises(OSError, match="missing"):
            mpi.save(parts.mlp(), "missing/network")
        trainer = mpi.distribute(parts.trainer(), mpi.MPI.COMM_WORLD.Split(mpi.rank))
        mpi.save(trainer, f"trainer{mpi.rank}")
        if mpi.rank == 1:
            mpi.save(trainer.network, "network")
            assert os.path.exists("network")
    """
    python(code, *TWO_RANKS, MPIEXEC_TIMEOUT="120")
    assert all(cynn.load(tmp_path / name) for name in ("trainer0", "trainer1", "network"))


def test_split_and_metrics_match_one_process_and_resume(python, tmp_path):
    code = """
        import copy, cynn, numpy as np, parts
        from cynn import mpi
        from reference import assert_same_state
        cynn.manual_seed(mpi.rank)
        x, y = parts.blobs(91)
        weights = 1.0 + np.arange(91)
        def sum_weights(prediction, y, sample_weight):
            return sample_weight.sum()
        for fraction in 0.01, 0.2:  # with 0.01, one rank has no validation rows
            options = {"validation": fraction, "metrics": ["accuracy", sum_weights]}
            trainer = mpi.distribute(parts.trainer(parts.mlp().astype("f8"), None, cynn.SGD(0)))
            expected = parts.fit(copy.deepcopy(trainer), x, y, sample_weight=weights, **options)
            x_shard, y_shard, weight_shard = map(mpi.shard, (x, y, weights))
            actual = parts.fit(trainer, x_shard, y_shard, sample_weight=weight_shard, **options)
            for name in expected:
                np.testing.assert_allclose(actual[name], expected[name], 1e-12)

        trainer = mpi.distribute(parts.trainer(parts.mlp()))
        options = {"validation": (x_shard, (y_shard + 1) % 3), "patience": 9, "batch_size": 8}
        def save_epoch_2(trainer, history):
            if trainer.epochs == 2:
                mpi.save(trainer, "checkpoint")
        expected = parts.fit(trainer, x_shard, y_shard, epochs=4, callbacks=save_epoch_2, **options)
        resumed = mpi.distribute(cynn.load("checkpoint"))
        actual = parts.fit(resumed, x_shard, y_shard, epochs=2, **options)
        assert actual["loss"] == expected["loss"][2:]
        assert actual.best_epoch == expected.best_epoch <= 2
        assert_same_state(resumed.network, trainer.network)
    """
    python(code, *TWO_RANKS, MPIEXEC_TIMEOUT="120")


def test_ranks_may_have_different_batch_counts(python):
    code = """
        import copy, numpy as np, parts
        from cynn import mpi
        x, y = parts.blobs(60)
        actual = mpi.distribute(parts.trainer(parts.mlp().astype("f8")))
        expected = copy.deepcopy(actual)
        local_rows = [slice(20, 30)] if mpi.rank else [slice(0, 20), slice(30, 60)]
        histories = []
        for trainer, slices in (actual, local_rows), (expected, [slice(0, 30), slice(30, 60)]):
            def generate_batches():
                return ((x[rows], y[rows]) for rows in slices)
            options = {"validation": generate_batches, "metrics": "accuracy", "verbose": False}
            histories.append(trainer.fit(generate_batches, epochs=2, **options))
        for name in histories[1]:
            np.testing.assert_allclose(histories[0][name], histories[1][name], 1e-10)
    """
    python(code, *TWO_RANKS, MPIEXEC_TIMEOUT="120")


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
@pytest.mark.parametrize(("cores", "expected"), [("range(4)", 2), ("range(rank, 8, 2)", 4)])
def test_ranks_divide_the_cores_of_their_affinity(python, cores, expected):
    code = f"""
        import os, cynn, parts
        from cynn.mpi import distribute, rank
        os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: set({cores})
        cynn.set_num_threads(16)
        distribute(parts.trainer())
        print(cynn.get_num_threads(), end="")
    """
    assert python(code, *TWO_RANKS, MPIEXEC_TIMEOUT="120") == 2 * str(expected)
