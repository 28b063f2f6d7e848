SEEN = []


def remember(rollout):
    SEEN.append(rollout)
    return 0.0
