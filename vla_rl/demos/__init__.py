"""Demonstrations and supervised fine-tuning."""
