"""The event store on Valkey, standalone or cluster."""
