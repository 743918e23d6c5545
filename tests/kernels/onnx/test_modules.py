"""`torch.onnx.export` of a user's module, run in ONNX Runtime."""

import onnx
import pytest
import torch
from torch.testing import assert_close

import deeptlf_kernels as dk
from tests.forests import probing_rows, random_forest
from tests.kernels.nn.modules import FOREST, MAKERS
from tests.kernels.onnx.runtime import open_session


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({name: make() for name, make in MAKERS.items()})
        for parameter in self.layers["SoftForest"].parameters():
            torch.nn.init.normal_(parameter, std=0.01)

    def forward(self, x):
        tame = x.nan_to_num().clamp(-3, 3)
        outputs = [f(tame if name == "NeuroTree" else x) for name, f in self.layers.items()]
        return *outputs, self.layers["SoftForest"](x, hard=True)


class Routes(torch.nn.Module):
    def __init__(self, forest):
        super().__init__()
        self.forest = forest

    def forward(self, x):
        words = dk.encode(x, self.forest)
        return words, dk.unpack(words, self.forest.n_nodes), dk.leaf_index(x, self.forest)


def check(module, program, batches):
    onnx.checker.check_model(model := program.model_proto, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    session = open_session(model.SerializeToString())
    for x in batches:
        found = tuple(map(torch.from_numpy, session.run(None, {"x": x.numpy()})))
        assert_close(found, module(x), rtol=1e-5, atol=2e-5)


def test_every_module_with_any_batch():
    torch.manual_seed(0)
    module, x = Everything().eval(), probing_rows(FOREST, 600).view(300, 2, 7)
    program = torch.onnx.export(module, (x[:4],), dynamic_shapes=({0: "rows"},), verbose=False)
    check(module, program, [x, x[:1], x[:0]])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("missing", torch.float32), ("zero_missing", torch.float64)]
)
def test_routes_of_an_exported_program_are_exact(kind, dtype):
    module = Routes(random_forest(kind)).eval()
    x, rows = probing_rows(module.forest, 2000, dtype), torch.export.Dim("rows")
    program = torch.export.export(module, (x[:4],), dynamic_shapes=({0: rows},))
    check(module, torch.onnx.export(program, verbose=False), [x])
