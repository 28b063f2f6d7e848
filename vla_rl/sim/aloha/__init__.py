"""gym-aloha: two tasks for a pair of ViperX arms."""
