"""What the loop needs from the world: a model, tools and a store. Adapters meet these protocols."""
