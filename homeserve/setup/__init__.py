"""What `homeserve setup` offers and decides, apart from any screen."""
