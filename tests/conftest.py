import itertools
import multiprocessing.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import settings

from thdpack.cli import main
from thdpack.packing.dataset import index_header
from thdpack.packing.format import manifest as m
from thdpack.packing.format.block import Block, slot_starts, token_type_for
from thdpack.packing.format.checksums import checksummed
from thdpack.packing.format.ledger import Count, Ledger
from thdpack.packing.format.shard import write_shard
from thdpack.packing.format.totals import count_totals
from thdpack.packing.layout import Layout
from thdpack.packing.pack import ORIGIN
from thdpack.packing.storage import Location

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")

os.environ.update(
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    RAY_USAGE_STATS_ENABLED="0",
)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """thdpack's caches are in the temporary folder, so the tests get one of their own."""
    tmp_path_factory.getbasetemp()  # pytest's folders stay in the usual place
    multiprocessing.util.get_temp_dir()  # and so does this one, which is deleted at exit
    folder = tempfile.mkdtemp(prefix="t")  # a short path, since Ray puts its sockets there
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def download_tokenizer():
    """Put a Hub tokenizer in the Hugging Face cache, and give its folder there.

    If that fails the test is skipped, except in CI, where it fails.
    """
    from huggingface_hub import model_info, try_to_load_from_cache

    from thdpack.pipelines.documents.tokenizer.files import download_hub_files

    def download(name):
        if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
            return os.path.dirname(cached)
        in_ci = os.environ.get("CI", "").lower() in ("true", "1")
        try:
            model_info(name, timeout=60 if in_ci else 3)  # a download would wait and retry
            return str(download_hub_files(name).paths["tokenizer.json"].parent)
        except Exception as error:
            if in_ci:
                raise
            pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")

    return download


@pytest.fixture
def cli():
    """Run a command in this process. Anything but a clean exit or a message fails the test."""

    def run(*args):
        return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)

    return run


def next_fit(slots, pack_size):
    bounds, room = [], 0
    for number, slot in enumerate(slots):
        if slot > room:
            bounds.append(number)
            room = pack_size
        room -= slot
    return np.array([*bounds, len(slots)])


def write_dataset(folder, documents, layout, masks, shard_packs, pad_id):
    lengths = np.array([len(document) for document in documents])
    bounds = next_fit(layout.slots(lengths), layout.pack_size)
    packs, starts = len(bounds) - 1, slot_starts(lengths, bounds, layout)
    vocab_size = int(max(pad_id, *map(max, documents))) + 1
    token_type = token_type_for(vocab_size)
    ids = np.full((packs, layout.pack_size), pad_id, dtype=token_type)
    mask = np.zeros(ids.shape, dtype=bool)
    for n, pack in enumerate(np.repeat(np.arange(packs), np.diff(bounds))):
        ids[pack, starts[n] : starts[n] + lengths[n]] = documents[n]
        mask[pack, starts[n] + 1 : starts[n] + lengths[n]] = True if masks is None else masks[n][1:]
    origins = np.zeros(len(lengths), dtype=ORIGIN)
    origins["row"] = np.arange(len(lengths))
    shards, indexes, staged = [], [], Location(folder) / "staged"
    for number, first in enumerate(range(0, packs, shard_packs)):
        rows, own = slice(first, first + shard_packs), bounds[first : first + shard_packs + 1]
        block = Block.assemble(
            input_ids=ids[rows],
            loss_mask=mask[rows],
            bounds=own - own[0],
            lengths=lengths[own[0] : own[-1]],
            origins=origins[own[0] : own[-1]],
            layout=layout,
        )
        shard, index = write_shard(
            staged, number, [block], pack_size=layout.pack_size, token_type=token_type
        )
        staged.publish(Location(folder) / shard.file)
        shards.append(shard)
        indexes.append(index)
    with checksummed(staged) as file:
        file.write(index_header(packs) + np.concatenate(indexes).tobytes())
    index = file.stored_as("index", ".npy")
    os.rename(staged.path, folder / index.file)
    count = Count(len(lengths), int(lengths.sum()))
    ledger = Ledger(read=count, kept=count)
    manifest = m.Manifest(
        layout=layout,
        token_type=token_type,
        vocab_size=vocab_size,
        pad_id=pad_id,
        tokenizer=None,
        settings={},
        totals=count_totals(lengths, bounds, int(mask.sum()), layout),
        planning=m.Planning(partitions=1, lower_bound=1, methods=["next fit"]),
        sources=[
            m.Source(name="ids", kind="tokens", description="", overlong="error", ledger=ledger)
        ],
        index=index,
        shards=shards,
    )
    (folder / m.MANIFEST).write_bytes(manifest.to_json())


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Write lists of ids as a dataset, in the order given, so that a test knows each pack."""

    def make(documents, *, masks=None, shard_packs=1000, pad_id=0, backend="torch", **layout):
        folder = tmp_path_factory.mktemp("dataset")
        layout = Layout(backend=backend, **layout)
        write_dataset(folder, documents, layout, masks, shard_packs, pad_id)
        return folder

    return make


@pytest.fixture(scope="session")
def s3_server():
    """moto's S3 server on loopback, and dummy credentials in the environment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    endpoint = f"http://127.0.0.1:{port}"
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, "moto's server did not start"
            time.sleep(0.1)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
                patch.delenv(name, raising=False)
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
            patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
            patch.setenv("NO_PROXY", "127.0.0.1")
            yield endpoint
    finally:
        server.kill()
        server.wait()


_buckets = itertools.count()


@pytest.fixture
def s3(s3_server):
    """The URL of a new, empty bucket."""
    bucket = f"bucket-{next(_buckets)}"
    request = urllib.request.Request(f"{s3_server}/{bucket}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return f"s3://{bucket}"
