"""The logic of `homeserve setup`, without any screen: what it offers, decides, saves and starts."""
