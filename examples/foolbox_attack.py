"""Compare a Foolbox attack with `strong`. It needs `pip install foolbox`.

Run this file, or load it as a plugin:

    caabench evaluate --plugin examples/foolbox_attack.py --model demo --suite linf --attack foolbox-pgd
"""

import foolbox

import caabench


def run_foolbox_pgd(model, images, labels, epsilon):
    """Foolbox's L-infinity PGD, 10 steps"""
    foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)
    _, clipped_images, _ = attack(foolbox_model, images, labels, epsilons=epsilon)
    return clipped_images


caabench.register_attack("foolbox-pgd", run_foolbox_pgd, suite="linf")

if __name__ == "__main__":
    report = caabench.evaluate("demo", suite="linf", attack="foolbox-pgd,strong", limit=32)
    print(report.to_frame()[["attack", "robust_accuracy", "forward_passes", "backward_passes"]])
    print(report)
