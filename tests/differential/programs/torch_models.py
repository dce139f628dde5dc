"""torch modules, optimizers and data loaders."""

import io

import torch
import torch._dynamo  # optimizers import it, which is slow, so the driver does that once for all runs

VARIANTS = "script/callable", "module/callable"


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.decoder.weight = self.encoder.weight
        self.register_buffer("offset", torch.ones(2))
        self.encoder.register_forward_hook(lambda module, inputs, output: output * 2)
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, 0.5)

    def forward(self, x):
        return self.decoder(self.encoder(x)) + self.offset


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model.decoder.weight.tolist()


def case_model_and_optimizer(call):
    def train_twice(model, optimizer, scheduler):
        train_step(model, optimizer)
        scheduler.step()
        return train_step(model, optimizer), model, optimizer

    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    weights, *returned = call(train_twice, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    return weights, train_step(*returned)


MODEL = Network()


def case_global_model(call):
    def predict():
        return MODEL(torch.ones(2)).tolist(), MODEL.training

    yield call(predict)
    MODEL.encoder.bias.data += 1
    MODEL.eval()
    yield call(predict)
    yield call(lambda optimizer: train_step(MODEL, optimizer), torch.optim.SGD(MODEL.parameters(), lr=0.1))


def case_gradient_hook(call):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda gradient: gradient * 0)
    return call(lambda weight: (weight.sum().backward(), weight.grad), weight)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def case_autograd_function():
    x = torch.ones(1, requires_grad=True)
    ReverseGradient.apply(x).backward()
    return x.grad


def case_checkpoint():
    torch.save(Squares(), file := io.BytesIO())
    file.seek(0)
    return type(torch.load(file, weights_only=False)) is Squares


def case_no_grad(call):
    with torch.no_grad():
        return call(lambda model: model(torch.ones(2)).requires_grad, Network())


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**EXPONENT


EXPONENT = 1


def case_data_loader_workers(call):
    global EXPONENT
    EXPONENT = 2
    return call(lambda: list(torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context="fork")))
