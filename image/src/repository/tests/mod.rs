mod gate;

pub(super) use gate::Gate;
