from common import Ledger
from stable_baselines3 import PPO


def count(module, inputs):
    Ledger.samples = len(inputs[0])  # the last call before an update is the one that is trained on


agent = PPO("MlpPolicy", "CartPole-v1", n_steps=40, batch_size=16, n_epochs=2)
agent.policy.value_net.register_forward_pre_hook(count)
Ledger.follow(agent.policy.optimizer)
agent.learn(10**6)
