"""Read the `model.json` of an earlier format as today's. The folder itself is never changed."""

from typing import Any

from demur.model.card import Certificate, ModelCard

Stored = dict[str, Any]

_MOST_PICTURES_IN_A_LESION = 8
_THYROID = {"modality": "US", "body_parts": ["THYR", "NECK", "THROAT"]}
_EXPECTED_BY_RECIPE = {
    "thyroid": _THYROID,
    "thyroid-best": _THYROID,
    "thyroid-paper": _THYROID,
    "breast": {"modality": "US", "body_parts": ["BREAST", "MAMM", "AXILLA", "CHEST", "THORAX"]},
}


def _unit(card: Stored, stored: Stored) -> str:
    """Formats 1 and 2 do not say whether they were certified on slides, but a slide left a hash for each tile."""
    made = stored["provenance"]
    images = stored.get("adaptation_images") or card["training_images"]
    cases = (made["findings"]["cases"] if stored.get("adaptation_images") else made["cases"]) or 1
    has_tiles = not card["inputs"]["trained_on_boxes"] and len(images) / cases > _MOST_PICTURES_IN_A_LESION
    return "slide" if has_tiles else "image"


def _arithmetic(card: Stored, stored: Stored, newest: Stored) -> str:
    """Format 2 has the precision of its newest thresholds, and none if they were set on a GPU."""
    if card["format"] == 1:
        return "unrecorded"
    is_newest_adaptation = stored is newest and stored["provenance"].get("parent")
    if card["probe"].get("int8_logits") and not is_newest_adaptation:
        return "int8"
    return card["precision"] or ("fp32" if stored["provenance"]["recipe"]["precision"] == "fp32" else "gpu-bf16")


def _certificate(card: Stored, stored: Stored, boxes: str, newest: Stored) -> Certificate:
    made, policy, arithmetic = stored["provenance"], stored["policy"], _arithmetic(card, stored, newest)
    both_open = all(policy[name]["threshold"] is not None for name in ("rule_out", "rule_in"))
    if card["format"] == 1 and both_open and policy["kind"] == "certified":
        # That release swapped thresholds that crossed, and did not record whether it had.
        policy = policy | {"evidence": "unverified"}
    adaptation = made.get("parent") and {
        "parent": made["parent"],
        "site": made.get("adapted_to"),
        "patients": made["site_patients"],
        "plan": made.get("plan"),
        "images": stored["adaptation_images"],
    }
    scope = {"unit": _unit(card, stored), "aggregator": "riskiest_lesion", "boxes": boxes, "arithmetic": arithmetic}
    certificate = Certificate.model_validate(
        {name: stored.get(name) for name in ("calibrations", "fallback", "site_map", "gate", "reference")}
        | {
            "scope": scope,
            "created": made["created"],
            "policy": policy,
            "settings": stored["policy_settings"],
            "performance": made["findings"],
            "adaptation": adaptation or None,
        }
    )
    left_at_the_first_site = newest["provenance"].get("parent") and not adaptation
    return certificate.closed() if left_at_the_first_site else certificate


def from_format_1_or_2(card: Stored) -> ModelCard:
    """These held one certificate in the card's own keys, and in format 2 another under `finder`."""
    own = card | {"calibrations": [member["calibration"] for member in card["members"]]}
    by_boxes: dict[str, Stored] = {"given" if card["inputs"]["trained_on_boxes"] else "none": own}
    if finder := card.get("finder"):
        by_boxes["found"] = finder["certificate"] | {"fallback": finder["fallback"]}
    newest = max(
        by_boxes.values(),
        key=lambda stored: (bool(stored["provenance"].get("parent")), stored["provenance"]["created"]),
    )
    certificates = [_certificate(card, stored, boxes, newest) for boxes, stored in by_boxes.items()]
    made = {name: card["provenance"][name] for name in ("versions", "recipe", "cases", "patients", "class_counts")}
    unchanged = "classes", "positive", "wording", "explain", "seed", "trunks", "probe", "checksums"
    return ModelCard.model_validate(
        {name: card[name] for name in unchanged}
        | {
            "inputs": card["inputs"] | {"expects": _EXPECTED_BY_RECIPE.get(made["recipe"]["name"], {})},
            "about": card.get("about", {}),
            "device": "auto" if card.get("precision") == "" else "cpu",
            "members": [_without(member, "calibration") for member in card["members"]],
            "finder": finder and _without(finder, "certificate", "fallback"),
            "certificates": sorted(certificates, key=lambda certificate: not certificate.in_force),
            "provenance": made
            | {"trained_on": card["provenance"].get("trained_on", []), "images": card["training_images"]},
        }
    )


def _without(stored: Stored, *names: str) -> Stored:
    return {name: value for name, value in stored.items() if name not in names}
