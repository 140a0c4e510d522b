"""The part of both loaders that knows no engine, with a model that loads itself as theirs do."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import save_file

from slotwise.rdma import PeerError, WeightClient, WeightServer
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.weights import Target, connect, load_weights

WIDTH = 16


class Rank(torch.nn.Module):
    """`fused` holds its share of the rows of `gate` and `up`, and `down` of the columns."""

    def __init__(self, rank=0, ranks=1, dtype=torch.float32):
        super().__init__()
        self.share, self.first = WIDTH // ranks, rank * WIDTH // ranks
        self.fused_weight, self.down_weight, self.norm_weight = (
            torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
            for shape in [(2, self.share, WIDTH), (WIDTH, self.share), (WIDTH,)]
        )

    def load(self, tensors):
        for name, tensor in tensors:
            if name in ("gate", "up"):
                part = tensor.narrow(0, self.first, self.share)
                self.fused_weight[int(name == "up")].copy_(part)
            elif name == "down":
                self.down_weight.copy_(tensor.narrow(1, self.first, self.share))
            elif name == "norm":
                assert tensor.shape == self.norm_weight.shape
                self.norm_weight.copy_(tensor)


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    matrices = {name: torch.randn(WIDTH, WIDTH) * 100 for name in ("gate", "up", "down")}
    return matrices | {"norm": torch.randn(WIDTH)}


@pytest.fixture
def serve(tmp_path, tensors):
    def serve(folder=tmp_path / "model"):
        folder.mkdir(parents=True)
        save_file(tensors, folder / "model.safetensors")
        return WeightServer(folder)

    return serve


@pytest.fixture(params=[1, 2], ids=["streamed", "sliced"])
def load(request, serve, tmp_path):
    """Loads the first rank."""

    def load(dtype=torch.float32, ties_embeddings=False, **options):
        model = Rank(0, request.param, dtype)
        target = Target(str(tmp_path / "model"), None, ties_embeddings, tp_size=request.param)
        with serve() as server:
            load_weights(model, model.load, Options(server.address, **options), target)

    return load


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2), (3, 4)])
def test_a_rank_gets_its_share_and_reads_only_its_rows(serve, tensors, monkeypatch, rank, ranks):
    model, read, load = Rank(rank, ranks), [], WeightClient._load

    def counted(client, wanted):
        read.extend(info.len for info in wanted)
        return load(client, wanted)

    monkeypatch.setattr(WeightClient, "_load", counted)
    with serve() as server:
        target = Target("model", tp_rank=rank, tp_size=ranks)
        load_weights(model, model.load, Options(server.address), target)
    fused = torch.stack([tensors[name].chunk(ranks)[rank] for name in ("gate", "up")])
    assert torch.equal(model.fused_weight, fused)
    assert torch.equal(model.down_weight, tensors["down"].chunk(ranks, dim=1)[rank])
    assert torch.equal(model.norm_weight, tensors["norm"])
    assert sum(read) == fused.nbytes + tensors["down"].nbytes + tensors["norm"].nbytes


@pytest.mark.parametrize("ranks", [1, 2])
def test_only_a_window_of_tensors_is_held(serve, tensors, monkeypatch, ranks):
    tensors.clear()
    tensors |= {f"t{i}": torch.ones(64, 64) for i in range(30)}
    arrived, held, load = [], [], WeightClient._load

    def watched(client, wanted):
        loaded = load(client, wanted)
        arrived.extend(weakref.ref(x) for x in loaded.values() if x.numel())
        return loaded

    def use(given):
        for _, tensor in given:
            assert tensor.sum() == 64 * 64
            held.append(sum(each() is not None for each in list(arrived)))

    monkeypatch.setattr(WeightClient, "_load", watched)
    gc.collect()
    with serve() as server:
        options = Options(server.address, window=6 * tensors["t0"].nbytes)
        load_weights(torch.nn.Module(), use, options, Target("model", tp_size=ranks))
    assert len(held) == 30
    assert 1 <= max(held) <= 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize(("name", "weight"), [("norm", "norm_weight"), ("up", "fused_weight")])
def test_a_missing_tensor_is_named_by_its_weight(load, tensors, name, weight, dtype):
    del tensors[name]
    with pytest.raises(ValueError, match=f"lacks a tensor for the model's {weight}"):
        load(dtype)


def test_a_weight_that_the_engine_pads_can_be_excused(load, tensors):
    del tensors["up"]
    load(padded=("fused_*",))


def test_an_unused_tensor_is_named(load, tensors):
    tensors["mtp.weight"] = torch.ones(4)
    with pytest.raises(ValueError, match=r"has mtp\.weight, which the model did not use"):
        load()


def test_tensors_that_no_model_uses_are_excused(load, tensors):
    tensors |= {name: torch.ones(4) for name in ("mtp.0", "lm_head.weight", "rotary_emb.inv_freq")}
    load(ties_embeddings=True, unused=("mtp.*",))


@pytest.mark.parametrize("rows", [WIDTH // 4, WIDTH * 2])
def test_a_tensor_of_another_size_is_named(load, tensors, rows):
    tensors["gate"] = torch.ones(rows, WIDTH)
    with pytest.raises(ValueError, match=rf"does not fit this model.*gate, of shape \[{rows}, 16"):
        load()


def test_another_model_is_not_taken_for_this_one(serve):
    with serve() as server, pytest.raises(PeerError, match="'other'"):
        connect(Options(server.address), Target("other"))


def test_another_run_of_the_same_name_is_refused_unless_it_is_named(serve, tensors, tmp_path):
    own = tmp_path / "run2" / "model"
    own.mkdir(parents=True)
    save_file(tensors, own / "model.safetensors")
    tensors["down"][3, 5] += 1
    with serve() as server:
        with pytest.raises(ValueError, match="their weights differ, as down does"):
            connect(Options(server.address), Target(str(own)))
        with connect(Options(server.address, name="model"), Target(str(own))) as client:
            assert torch.equal(client.load()["down"], tensors["down"])


def test_another_revision_is_refused(serve, tmp_path, monkeypatch):
    repo = tmp_path / "models--maker--model"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with serve(repo / "snapshots" / ("a" * 40)) as server:
        for commit in "a" * 40, "b" * 40:
            (repo / "snapshots" / commit).mkdir(exist_ok=True)
            (repo / "snapshots" / commit / "config.json").write_text("{}")
        connect(Options(server.address), Target("maker/model", "a" * 40)).close()
        with pytest.raises(ValueError, match=r"at revision a{40}.*config of b{40}"):
            connect(Options(server.address), Target("maker/model", "b" * 40))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_that_dies_is_named(serve, ranks):
    model, server = Rank(0, ranks), serve()

    def load_after_its_death(tensors):
        server.close()
        model.load(tensors)

    options = Options(server.address, timeout=1)
    with server, pytest.raises(PeerError, match=server.address):
        load_weights(model, load_after_its_death, options, Target("model", tp_size=ranks))


@pytest.mark.parametrize("as_given", [list, ",".join], ids=["list", "commas"])
def test_a_replica_takes_over_from_one_that_dies(serve, tensors, tmp_path, as_given):
    model, first, second = Rank(0, 2), serve(), serve(tmp_path / "copy" / "model")

    def load_after_its_death(tensors):
        first.close()
        model.load(tensors)

    options = Options.parse({"address": as_given([first.address, second.address])})
    with first, second:
        load_weights(model, load_after_its_death, options, Target("model", tp_size=2))
    assert torch.equal(model.down_weight, tensors["down"][:, : WIDTH // 2])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "missing required field `address`"),
        ({"address": "a", "adress": "b"}, "`adress`"),
        ({"address": "a", "expert_cache": "1GiB"}, "needs `experts`"),
        ({"experts": ["a", 9909]}, r"experts\[1\]"),
    ],
)
def test_wrong_options_are_named(given, cause):
    with pytest.raises(ValueError, match=f"--model-loader-extra-config: .*{cause}"):
        Options.parse(given)
