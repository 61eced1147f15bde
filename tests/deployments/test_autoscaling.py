from types import SimpleNamespace
from unittest.mock import Mock

from deployments.serve import autoscaling


def test_the_policy_scales_by_the_slots_that_engines_chose(monkeypatch):
    monkeypatch.setattr(autoscaling, "find_coordinator", Mock)
    policy = autoscaling.Policy(
        None, slots=1024, minimum=0, maximum=8, up_after_s=0, down_after_s=0
    )

    def replicas(running, reported):
        context = SimpleNamespace(
            app_name="pool",
            target_num_replicas=len(running),
            running_replicas=running,
            total_num_requests=600,
            aggregated_metrics=reported,
        )
        return policy(context)[0]

    assert replicas([], None) == 1
    assert replicas(["a"], {"slots": {"a": 256.0}}) == 3
    assert replicas([], {}) == 3  # It remembers them at zero.
