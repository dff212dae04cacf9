"""The pool survives the libraries that rebuild a loader."""

import pytest
import torch
from torch.utils import data

from millpond.torch import Collate, DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 20_000


class Rows(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"values": torch.full((WIDTH,), float(index)), "labels": index}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, values, labels):
        assert (values == labels[:, None]).all() and not values.is_shared()
        self.seen += labels.tolist()
        return {"loss": (values.mean() * self.weight - 1) ** 2}


def assert_pooled(source, batches):
    stats = source.stats()
    assert stats.batches >= batches and stats.fallbacks == 0 and stats.pool.memory.peak.live >= 4 * 4 * WIDTH


@pytest.mark.parametrize("dispatch_batches", [False, True])
def test_accelerate(dispatch_batches):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch_batches))
    loader, model = DataLoader(Rows(), 4, shuffle=True, num_workers=2), Model()
    prepared = accelerator.prepare(loader)
    for batch in prepared:
        model(**batch)
    assert sorted(model.seen) == list(range(24))
    assert_pooled(loader, 6)


def test_hugging_faces_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments, default_data_collator

    collate, model = Collate(default_data_collator, pin_memory=True), Model()
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "dataloader_num_workers": 2}
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **options)
    Trainer(model, arguments, data_collator=collate, train_dataset=Rows()).train()
    assert sorted(model.seen) == sorted(2 * list(range(24)))
    assert_pooled(collate, 12)


@pytest.mark.parametrize("is_from_hook", [False, True])
def test_lightning(is_from_hook):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def train_dataloader(self):
            return DataLoader(Rows(), batch_size=4, num_workers=2, memory_budget="1GiB")

        def predict_dataloader(self):
            return self.train_dataloader()

        def training_step(self, batch):
            self.loader = self.trainer.train_dataloader
            return self.model(**batch)["loss"]

        def predict_step(self, batch):
            self.loader = self.trainer.predict_dataloaders
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    # To predict, it makes a new loader with a sampler of its own.
    for run in trainer.fit, trainer.predict:
        module = Module()
        original = None if is_from_hook else module.train_dataloader()
        run(module, original)
        assert module.model.seen == list(range(24))
        assert_pooled(module.loader, 6)
    assert module.loader is not original and module.loader.memory_budget == "1GiB"


def test_torchdatas_stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    collate, model = Collate(), Model()
    first, second = (StatefulDataLoader(Rows(), 4, shuffle=True, num_workers=2, collate_fn=collate) for _ in range(2))
    batches = iter(first)
    model(**next(batches))
    model(**next(batches))
    second.load_state_dict(first.state_dict())
    for batch in second:
        model(**batch)
    assert sorted(model.seen) == list(range(24))
    assert_pooled(collate, 6)


def test_timm_can_turn_mixup_off():
    from timm.data import FastCollateMixup
    from timm.data.loader import PrefetchLoader

    samples = [(torch.full((3, 128, 128), index, dtype=torch.uint8).numpy(), index) for index in range(8)]
    inner = DataLoader(samples, 4, num_workers=1, collate_fn=FastCollateMixup(label_smoothing=0, num_classes=8))
    loader = PrefetchLoader(inner, device=torch.device("cpu"))
    assert loader.mixup_enabled
    loader.mixup_enabled = False
    assert torch.equal(torch.cat([labels for _, labels in loader]), torch.eye(8))
    assert inner.stats().batches == 2


@pytest.fixture
def torchscript(monkeypatch):
    """Some libraries use TorchScript's decorators as they are imported, and newer releases of PyTorch have none."""
    for name in "interface", "script":
        monkeypatch.setattr(torch.jit, name, lambda value: value, raising=False)


def test_monai_undoes_its_padding(torchscript):
    from monai.data import Dataset, pad_list_data_collate
    from monai.transforms import BatchInverseTransform, Compose, Flipd

    transform = Compose([Flipd("image", 0)])
    samples = [{"image": torch.rand(1, 100 + 20 * index, 200)} for index in range(2)]
    loader = DataLoader(Dataset(samples, transform), 2, num_workers=1, collate_fn=pad_list_data_collate)
    restored = BatchInverseTransform(transform, loader)(next(iter(loader)))
    for sample, original in zip(restored, samples, strict=True):
        assert torch.equal(sample["image"], original["image"])
    assert loader.stats().batches == 1


def test_webdataset_batches_before_the_loader(tmp_path):
    import webdataset

    with webdataset.TarWriter(path := str(tmp_path / "shard.tar")) as shard:
        for index, row in zip(range(24), Rows(), strict=False):
            shard.write({"__key__": f"{index:02}", "values.npy": row["values"].numpy(), "cls": index})
    batches = webdataset.WebDataset(path, shardshuffle=False).decode().to_tuple("values.npy", "cls").batched(4)
    collate, model = Collate(), Model()
    for values, labels in webdataset.WebLoader(batches, batch_size=None, num_workers=1, collate_fn=collate):
        model(values, labels)
    assert model.seen == list(range(24))
    assert_pooled(collate, 6)


def test_torch_geometrics_collater(torchscript):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.loader.dataloader import Collater

    graphs = [Data(torch.rand(50 + index, 1000), torch.randint(50, (2, 90)), y=index) for index in range(8)]
    loader = DataLoader(graphs, 4, num_workers=1, collate_fn=Collater(graphs))
    for ours, stock in zip(loader, GraphLoader(graphs, 4), strict=True):
        assert type(ours) is type(stock)
        torch.testing.assert_close(ours.to_dict(), stock.to_dict(), rtol=0, atol=0)
        assert torch.equal(ours[3].x, stock[3].x)
    assert_pooled(loader, 2)
