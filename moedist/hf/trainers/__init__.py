"""What the trainers of transformers and TRL need for our experts, beside the `TrainerMixin` in hf/trainer.py."""
