"""The kinds of model that the trainer takes, behind the one interface `CausalLM`."""
