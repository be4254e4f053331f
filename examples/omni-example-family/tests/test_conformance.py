from omni_core.testing import FamilyConformance


class TestSwirl(FamilyConformance):
    family = "swirl"
