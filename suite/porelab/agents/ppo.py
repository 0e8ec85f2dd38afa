"""PPO (Schulman et al., 2017), with the clipped objective and no entropy bonus."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from porelab.agents.algorithm import Agent, Transitions
from porelab.agents.learner import AgentLearner, AgentModule, LossFunction
from porelab.agents.networks import ACTION_SIZE, STATE_SIZE, build_mlp
from porelab.core.specs.process import EPISODE_STEPS
from porelab.process.eagar_tsai import NumericArray

ROLLOUT_STEPS = 2048
EPOCHS_PER_ROLLOUT = 10
CLIP_RANGE = 0.2
GAE_LAMBDA = 0.95
VALUE_LOSS_WEIGHT = 0.5


class ActorCritic(nn.Module):
    """A Gaussian policy with a state-independent standard deviation, and a separate value network."""

    def __init__(self) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(ACTION_SIZE))
        self.mean, self.value = (
            build_mlp(STATE_SIZE, 64, 64, output_size, activation=nn.Tanh) for output_size in (ACTION_SIZE, 1)
        )
        for network, last_gain in ((self.mean, 0.01), (self.value, 1.0)):
            linear_layers = [layer for layer in network if isinstance(layer, nn.Linear)]
            for layer, gain in zip(linear_layers, (2**0.5, 2**0.5, last_gain), strict=True):
                nn.init.orthogonal_(layer.weight, gain)
                nn.init.zeros_(layer.bias)

    def compute_log_likelihood(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the policy's log-likelihood of each row of `actions` in `states`."""
        z_scores: Tensor = (actions - self.mean(states)) / self.log_std.exp()
        return (-0.5 * z_scores.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(1)


class PPOModule(AgentModule):
    """The actor-critic network of PPO."""

    def setup(self) -> None:
        self.policy = ActorCritic()

    def select_greedy_actions(self, states: Tensor) -> Any:
        return self.policy.mean(states).clamp(-1, 1)


class PPOLearner(AgentLearner):
    """Trains the policy and the value network with one optimizer."""

    max_gradient_norm, adam_epsilon = 0.5, 1e-5

    def get_loss_functions(self) -> dict[str, LossFunction]:
        return {"policy": self.compute_policy_loss}

    def compute_policy_loss(
        self, module: PPOModule, rows: Tensor, rollout_estimates: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the clipped surrogate loss plus the weighted value loss on `rows`, and the metrics to log.

        The columns of `rollout_estimates` are the rollout's log-likelihoods, advantages and returns.
        """
        batch = Transitions.from_rows(rows)
        old_log_likelihoods, advantages, returns = rollout_estimates.T
        if len(rows) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_likelihoods = module.policy.compute_log_likelihood(batch.states, batch.actions)
        ratios = (log_likelihoods - old_log_likelihoods).exp()
        unclipped_objective = advantages * ratios
        clipped_objective = advantages * ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
        actor_loss = -torch.minimum(unclipped_objective, clipped_objective).mean()
        critic_loss = (module.policy.value(batch.states)[:, 0] - returns).square().mean()
        metrics = {"loss": critic_loss, "actor_loss": actor_loss, "log_likelihood": log_likelihoods.mean()}
        return actor_loss + VALUE_LOSS_WEIGHT * critic_loss, metrics


def compute_generalized_advantages(td_errors: NumericArray, first_step: int, discount: float) -> NumericArray:
    """Return the discounted sums of `td_errors`, truncated at episode ends.

    `first_step` is the run's step count at `td_errors[0]`, and locates the episode ends.
    """
    advantages, next_advantage = np.empty_like(td_errors), 0.0
    for index in reversed(range(len(td_errors))):
        is_episode_end = (first_step + index + 1) % EPISODE_STEPS == 0
        decay = 0.0 if is_episode_end else discount * GAE_LAMBDA
        advantages[index] = next_advantage = td_errors[index] + decay * next_advantage
    return advantages


class PPO(Agent):
    """PPO, which trains for `EPOCHS_PER_ROLLOUT` epochs after every `ROLLOUT_STEPS` environment steps."""

    module_class, learner_class, buffer_capacity = PPOModule, PPOLearner, ROLLOUT_STEPS

    def select_exploration_action(self, state: Tensor, rng: np.random.Generator) -> Any:
        policy = self.network.policy
        return policy.mean(state).numpy()[0] + policy.log_std.exp().numpy() * rng.standard_normal(ACTION_SIZE)

    def learn_after_step(self, rng: np.random.Generator) -> None:
        if self.step_count % ROLLOUT_STEPS:
            return
        # The policy is constant during a rollout, so its values and log-likelihoods are computed in one batch.
        rows, policy = torch.from_numpy(self.transition_buffer), self.network.policy
        batch = Transitions.from_rows(rows)
        with torch.no_grad():
            values = policy.value(batch.states)[:, 0]
            td_errors = batch.rewards + self.spec.discount * policy.value(batch.next_states)[:, 0] - values
            advantages = torch.from_numpy(
                compute_generalized_advantages(td_errors.numpy(), self.step_count - ROLLOUT_STEPS, self.spec.discount)
            )
            log_likelihoods = policy.compute_log_likelihood(batch.states, batch.actions)
            rollout_estimates = torch.stack([log_likelihoods, advantages, advantages + values], 1)
        for _ in range(EPOCHS_PER_ROLLOUT):
            for row_indices in torch.from_numpy(rng.permutation(ROLLOUT_STEPS)).split(self.spec.batch_size):
                self.learner.step_optimizer("policy", rows[row_indices], rollout_estimates[row_indices])
