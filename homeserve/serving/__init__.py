"""What is being served, and to whom: the models, and the requests that are open."""
