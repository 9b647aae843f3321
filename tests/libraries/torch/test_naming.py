import gc
import weakref

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from gpudebug.libraries.torch.naming import Names  # noqa: E402


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList([nn.Linear(2, 3)])
        self.bn1 = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.bn1(self.h[0](x))


def names_of(*models, optimizer=None):
    names = Names()
    for model in models:
        names.add_model(model)
    if optimizer:
        names.add_optimizer(optimizer)
    return names


def test_parameters_gradients_buffers_and_optimizer_state():
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    weight, names = net.h[0].weight, names_of(net.bn1, nn.DataParallel(net), optimizer=optimizer)
    asked = [weight.T[1], weight.grad, net.bn1.running_var, optimizer.state[weight]["exp_avg_sq"]]
    assert list(map(str, names.of_tensors(asked))) == [
        "`h.0.weight`",
        "`h.0.weight.grad`",
        "`bn1.running_var`",
        "Adam's `exp_avg_sq` of `h.0.weight`",
    ]
    others = [weight * 1, torch.ones(0), torch.eye(2).to_sparse(), torch.ones(2, device="meta")]
    assert names.of_tensors(others) == [None] * 4


def test_parameters_in_one_storage_are_told_apart():
    layer, flat = nn.Linear(2, 2), torch.zeros(6)
    layer.weight.data, layer.bias.data = flat[:4].view(2, 2), flat[4:]
    found = names_of(layer).of_tensors([flat[5], flat[:2], flat])
    assert [name and name.owner for name in found] == ["bias", "weight", None]


def test_only_models_that_share_names_get_a_prefix():
    actor, critic, net = nn.Linear(1, 1), nn.Linear(1, 1), Net()
    names = names_of(actor, critic, net, nn.MSELoss())
    found = names.of_tensors([actor.bias, critic.bias, net.bn1.bias])
    assert [name.owner for name in found] == ["actor.bias", "critic.bias", "bn1.bias"]


def test_parameters_that_only_an_optimizer_holds():
    net, loose = Net(), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([loose, nn.Parameter(torch.ones(1)), net.bn1.bias])
    names = names_of(optimizer=optimizer)
    names.find_owners()
    found = names.of_tensors(optimizer.param_groups[0]["params"])
    assert [name.owner for name in found] == ["loose", "param_groups[0]['params'][1]", "bn1.bias"]


def test_nothing_is_kept_alive():
    models = [Net()]
    names, gone = names_of(*models), weakref.ref(models[0])
    assert names.parameters()
    models.clear()
    gc.collect()
    assert gone() is None
    assert names.parameters() == []
