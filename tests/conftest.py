import compileall
import gc
import multiprocessing
import os
import shutil

import pytest
import torch
import torch._dynamo  # The first optimizer would import it, which takes seconds in each fork.
from hypothesis import settings

from mountaincar_ppo import train
from mountaincar_ppo.inhouse.trainer import load_kernels
from tests.helpers import ROOT, SEED, SMALL_SETTINGS
from tests.in_process_pool import use_in_process_pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# `TEST_START_METHOD=spawn make test` starts workers as macOS and Windows do.
if method := os.environ.get("TEST_START_METHOD"):
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    """Compile the bytecode and the Numba kernels once, instead of in every subprocess."""
    compileall.compile_dir(ROOT / "mountaincar_ppo", quiet=1)
    load_kernels()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def in_process():
    """Make `train` and `resume` check and train their runs in the test's process."""
    with use_in_process_pool():
        yield


@pytest.fixture(scope="session")
def trained_runs(tmp_path_factory):
    """The directory of a short run of each algorithm, by name. Tests must not modify them."""
    log_directory = tmp_path_factory.mktemp("trained")
    hyperparams = SMALL_SETTINGS | {"n_envs": 2}
    del hyperparams["n_epochs"]  # TRPO does not have it.
    algos = ["ppo", "inhouse", "trpo", "ppo_lstm"]
    with use_in_process_pool():
        run_directories = train(
            algos,
            seed=SEED,
            n_timesteps=500,
            hyperparams=hyperparams,
            log_folder=log_directory,
            eval_freq=256,
        )
    return dict(zip(algos, run_directories, strict=True))


@pytest.fixture
def copy_run(trained_runs, tmp_path):
    """A function that copies the run of an algorithm, for a test that modifies it."""
    return lambda algo: shutil.copytree(trained_runs[algo], tmp_path / "copies" / algo)
