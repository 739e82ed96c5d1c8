"""The Lightning callback: a resumed run takes the batches that an unbroken one does."""

import json
import os
import socket
import subprocess
import sys

import lightning_kit
import pytest
from lightning_kit import Noting, fit, shared
from torch.utils.data import DataLoader

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def rows(known=True):
    numbers = stoker.range(11).shuffle()
    return numbers if known else numbers.filter(lambda n: True)


def plain(epochs):
    with rows().batch(3).loader() as loader:
        return [batch.tolist() for _ in range(epochs) for batch in loader]


def flat(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 12}], ids=str)
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("known", [True, False], ids=["length", "no length"])
def test_every_checkpoint_resumes_with_the_next_batch(tmp_path, known, validate, end):
    def data():  # With and without a DataLoader.
        return DataLoader(rows(known).to_torch(), batch_size=3) if validate else rows(known).batch(3).to_torch()

    assert fit(data(), save=tmp_path, validate=validate, **end).seen == plain(3)
    points = ["batch-1", "batch-3", "batch-4", "epoch-4", "batch-6", *["validation-4"] * validate]
    got = {point: fit(data(), resume=tmp_path / f"{point}.ckpt", validate=validate, **end).seen for point in points}
    assert got == {point: plain(3)[int(point[-1]) :] for point in points}


@pytest.mark.parametrize("known", [True, False])
def test_a_run_resumes_again_and_again(tmp_path, known):
    seen, resume = [], None
    for steps in (2, 3, 4, 5, 8, 11):
        seen += fit(rows(known).batch(3).to_torch(), save=tmp_path, resume=resume, max_steps=steps).seen
        resume = tmp_path / f"{'epoch' if steps % 2 else 'batch'}-{steps}.ckpt"
    assert seen == plain(3)[:11]


@pytest.mark.parametrize("limit", [None, 3])
def test_endless_data_resume(tmp_path, limit):
    def run(**how):
        return fit(rows().repeat().batch(4).to_torch(), max_steps=8, limit_train_batches=limit, **how).seen

    whole = run(save=tmp_path)
    for step in (2, 3, 4):
        assert run(resume=tmp_path / f"batch-{step}.ckpt") == whole[step:]


@pytest.mark.parametrize("known", [True, False])
def test_data_that_are_made_anew_each_epoch_still_reshuffle(tmp_path, known):
    class Reloading(Noting):
        def train_dataloader(self):
            return DataLoader(rows(known).to_torch(), batch_size=3)

    def run(**how):
        return fit(None, model=Reloading(), max_epochs=3, reload_dataloaders_every_n_epochs=1, **how).seen

    assert run(save=tmp_path) == plain(3)
    for point in ("batch-4", "epoch-4", "batch-6"):
        assert run(resume=tmp_path / f"{point}.ckpt") == plain(3)[int(point[-1]) :]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("size", [1, 5])
def test_another_batch_size_loses_nothing(tmp_path, size, validate):
    fit(rows().batch(3).to_torch(), save=tmp_path, max_epochs=1, validate=validate)
    for point in ["batch-2", "batch-4", "epoch-4", *["validation-4"] * validate]:
        resumed = fit(rows().batch(size).to_torch(), resume=tmp_path / f"{point}.ckpt", max_epochs=2, validate=validate)
        assert flat(resumed.seen) == flat(plain(2)[int(point[-1]) :]), point


def test_a_step_that_fails_is_taken_again(tmp_path):
    class Failing(Noting):
        def training_step(self, batch):
            if len(self.seen) == 2:
                self.trainer.save_checkpoint(tmp_path / "failed.ckpt")  # As OnExceptionCheckpoint would.
                raise OverflowError
            return super().training_step(batch)

    with pytest.raises(OverflowError):
        fit(rows().batch(3).to_torch(), model=Failing(), max_epochs=2)
    assert fit(rows().batch(3).to_torch(), resume=tmp_path / "failed.ckpt", max_epochs=2).seen == plain(2)[2:]


def test_a_lightning_that_hides_how_far_it_has_read_is_refused():
    class Hiding(Noting):
        def training_step(self, batch):
            del self.trainer.fit_loop._data_fetcher.batches
            return super().training_step(batch)

    with pytest.raises(stoker.StokerError, match="does not work with Lightning"):
        fit(rows().batch(3).to_torch(), model=Hiding(), max_epochs=1)


def test_data_whose_place_cannot_be_known_are_refused():
    with pytest.raises(stoker.StokerError, match="num_workers=0"):
        fit(DataLoader(rows().to_torch(), num_workers=1), max_epochs=1)
    with pytest.raises(stoker.StokerError, match="to_torch"):
        fit(DataLoader(range(3)), max_epochs=1)


def test_two_ranks_resume_as_two_or_as_one_and_one_as_two(tmp_path, loopback_only):
    alone = {known: fit(shared(known), save=tmp_path / f"one-{known}", max_epochs=2).seen for known in (True, False)}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, lightning_kit.__file__, tmp_path]
    ranks = [subprocess.Popen(command, env=os.environ | world | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    first, second = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    for known, whole in alone.items():
        for rank in (first, second):
            assert rank[f"same {known}"] == rank[f"whole {known}"][5:]
            assert rank[f"grown {known}"][5:] == rank[f"whole {known}"][12:]
        assert sorted(flat(whole[:14] + first[f"grown {known}"][:5] + second[f"grown {known}"][:5])) == list(range(48))
        shrunk = fit(shared(known), resume=tmp_path / f"two-{known}/batch-5.ckpt", max_epochs=2, validate=True)
        before = first[f"whole {known}"][:5] + second[f"whole {known}"][:5]
        assert sorted(flat(before + shrunk.seen[:14])) == list(range(48))
        assert (shrunk.seen[14:], shrunk.validated) == (whole[24:], 2)
