"""Two ranks in two processes, which serve one model after another: starting them is what takes time."""

import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from torch import distributed

from harness.driver import Driver, Generation


@contextmanager
def shard_pair():
    """Gives a function from a model and pairs of a prompt and an adapter's folder to their generations."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:

        def generate(model, requests, **options):
            with tempfile.TemporaryDirectory() as folder:
                ranks = [
                    pool.submit(
                        _generate, model, requests, rank=rank, rendezvous=f"file://{folder}/meet", **options
                    )
                    for rank, pool in enumerate((first, second))
                ]
                return [rank.result(timeout=120) for rank in ranks][-1]

        try:
            yield generate
        finally:
            # A rank whose partner failed would wait for it.
            for pool in (first, second):
                for process in pool._processes.values():
                    process.kill()


def _generate(model, requests, on_gpus=False, **options):
    # A first stage learns sampled tokens only from the router.
    staged = "layer_bounds" in options
    device = f"cuda:{options['rank']}" if on_gpus else "cpu"
    driver = Driver(model, shards=1 if staged else 2, device=device, **options)
    try:
        batch = [
            Generation(prompt, driver.install(adapter) if adapter else 0) for prompt, adapter in requests
        ]
        return driver.generate(batch, chunk=32, **{"new_tokens": 1} if staged else {})
    finally:
        # NCCL waits for every graph that holds its collectives to be freed.
        driver.shard = None
        gc.collect()
        distributed.destroy_process_group()
