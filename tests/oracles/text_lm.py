"""Reference implementation of link prediction with a language model: a Transformers loop."""

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from ray_fair.link.lm.loading import enable_tuning, get_tuned_modules, load_model, load_tokenizer


class ReferenceLinkPredictor(nn.Module):
    """Encodes both endpoints of every pair, padded to the longest text of the batch."""

    def __init__(self, source, params, texts):
        super().__init__()
        self.params, self.texts = params, texts
        self.tokenizer, self.model = load_tokenizer(source, texts), load_model(source)
        enable_tuning(self.model, params)
        hidden_size = self.model.config.hidden_size
        self.head = nn.Sequential(
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(hidden_size, 1),
        ).eval()

    def get_parameters(self):
        return [weight for weight in self.parameters() if weight.requires_grad]

    @torch.no_grad()
    def copy_weights(self, predictor):
        for target, source in zip(self.get_parameters(), predictor.get_parameters(), strict=True):
            target.copy_(source)
        return self.to(predictor.device)

    def set_dropout(self, is_enabled):
        for module in (*get_tuned_modules(self.model, self.params.train_layers), self.head):
            module.train(is_enabled)

    def embed_nodes(self, nodes):
        texts = [self.texts[node] for node in nodes]
        return embed_texts(self.model, self.tokenizer, texts, self.params.max_length)

    def forward(self, endpoints):
        """Return the logits of `endpoints`, which has shape (..., 2)."""
        first, second = map(self.embed_nodes, endpoints.reshape(-1, 2).T)
        return self.head(first * second).view(endpoints.shape[:-1])


def embed_texts(model, tokenizer, texts, max_length=None):
    """Return each text's mean of the last hidden states over its tokens."""
    batch = tokenizer(
        list(texts), padding=True, truncation=True, max_length=max_length, return_tensors="pt"
    ).to(model.device)
    mask = batch["attention_mask"]
    states = model(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class ReferenceOptimizer:
    def __init__(self, reference, lr, step_count):
        self.weights = reference.get_parameters()
        groups = [{"params": [], "weight_decay": decay} for decay in (0.01, 0.0)]
        for name, weight in reference.named_parameters():
            if weight.requires_grad:
                is_exempt = name.endswith(("bias", "LayerNorm.weight", "layer_norm.weight"))
                groups[1 if is_exempt else 0]["params"].append(weight)
        self.adam = torch.optim.AdamW(groups, lr=lr)
        self.scheduler = transformers.get_linear_schedule_with_warmup(self.adam, 0, step_count)

    def step(self, loss):
        self.adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.adam.step()
        self.scheduler.step()


def compute_label_loss(logits, labels):
    return binary_cross_entropy_with_logits(logits, torch.tensor(labels).to(logits))


def compute_fsed_loss(logits, is_linked, oracle_logits, is_selected):
    student, teacher = logits.sigmoid(), torch.tensor(oracle_logits).sigmoid()
    divergence = student * (student / teacher).log()
    divergence = divergence + (1 - student) * ((1 - student) / (1 - teacher)).log()
    cross_entropy = -torch.where(torch.tensor(is_linked), student, 1 - student).log()
    return torch.where(torch.tensor(is_selected), cross_entropy, divergence).mean()


def compute_anpo_loss(logits, reference_logits, is_linked, beta, penalty):
    ratios = logits.sigmoid().log() - torch.tensor(reference_logits).to(logits).sigmoid().log()
    preferred, rejected = ratios.T
    margin = preferred - rejected
    positive = -logsigmoid(beta * (margin - penalty * (-preferred).clamp(min=0)))[is_linked]
    negative = -logsigmoid(-beta * (margin + penalty * preferred.clamp(min=0)))[~is_linked]
    return sum(losses.mean() for losses in (positive, negative) if len(losses))


def find_triples(endpoints, labels, logits, sensitive):
    """Return (preferred, rejected) indices into `endpoints`, from a loop over the anchors."""
    triples = []
    for anchor in np.flatnonzero(sensitive >= 0):
        by_type = {(label, is_intra): [] for label in (True, False) for is_intra in (True, False)}
        for index in np.flatnonzero((endpoints == anchor).any(axis=1)):
            partner = endpoints[index].sum() - anchor
            if sensitive[partner] >= 0:
                is_intra = sensitive[partner] == sensitive[anchor]
                score = logits[index] if labels[index] else -logits[index]
                by_type[labels[index], is_intra].append((score, partner, index))
        for label in (True, False):
            if candidates := by_type[label, not label]:
                triples += [(min(candidates)[2], rejected[2]) for rejected in by_type[label, label]]
    return triples
