"""Running ranks, rollout actors and simulators on Ray. No other package imports Ray."""
