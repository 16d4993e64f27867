"""The script behind the README's finding and picture: a VAE whose KL term is cut by mistake."""

import torch
from torch import nn
from torch.nn import functional as F


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 64))

    def forward(self, x):
        mean, logvar = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * (logvar / 2).exp()
        return self.decoder(z), mean, logvar


torch.manual_seed(0)
vae, patterns = VAE(), torch.randn(4, 64)
optimizer = torch.optim.Adam(vae.parameters(), lr=1e-3)
for _ in range(10):
    x = torch.randn(32, 4) @ patterns
    optimizer.zero_grad()
    output, mean, logvar = vae(x)
    recon = F.mse_loss(output, x)
    kl = (mean**2 + logvar.exp() - logvar - 1).mean() / 2
    loss = recon + 0.1 * kl.item()
    loss.backward()
    optimizer.step()
