"""The experts' LoRA adapters beside PEFT's: their files, their switches and their training."""
