"""DeepSeek sparse attention in models: the rules for its indexers, and for the latent attention that they steer."""
