"""Changing the algorithm: PPO with a penalty on the KL divergence from the policy that acted.

    jaxrl-e2e train --env=CartPole-v1 --agent=examples/anchored_ppo.py:AnchoredPPO --kl_coef=0.0,1.0

The new field is a flag that can be swept, and the new diagnostic is a column of the logs.
"""

import dataclasses

import jaxrl_e2e as rl


@dataclasses.dataclass(frozen=True)
class AnchoredPPO(rl.PPO):
    kl_coef: float = rl.setting(0.5, "Weight of the KL penalty.", low=0)

    def loss(self, model, params, batch):
        loss, diagnostics = super().loss(model, params, batch)  # One value per sample.
        penalty = self.kl_coef * diagnostics["approx_kl"]
        return loss + penalty, {**diagnostics, "kl_penalty": penalty}
