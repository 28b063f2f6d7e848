"""What the policy server and remote robots share: who may connect, and how messages are encoded."""
