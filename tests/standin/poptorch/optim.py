import torch


class Adam(torch.optim.Adam):
    def __init__(
        self, params, lr=1e-3, loss_scaling=1.0, max_grad_norm=float("inf"), accum_type=torch.float32
    ):
        assert accum_type in (torch.float16, torch.float32)
        super().__init__(params, lr=lr)
        self.loss_scaling, self.max_grad_norm, self.accum_type = (
            loss_scaling,
            float(max_grad_norm),
            accum_type,
        )

    def step(self, closure=None):
        raise AssertionError("the executor makes the update; never call step()")
