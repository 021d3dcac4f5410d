"""The numbers that no theory gives. `make bench-constants` scores each, halved and doubled, on generated traces."""

# Demand
SERVICE_SAMPLE = 30
"""The service time is the mean of about so many requests,"""
SERVICE_SECONDS = 10
"""or of about so many seconds, if they hold more."""
JITTER_SECONDS = 60
"""With only a gauge, the service time is read from this much of it,"""
TRUST_SECONDS = 4
"""and the offered load returns to the gauge in this time while nothing waits."""
ARRIVAL_SERVICES = 0.5
"""The arrival rate is the mean over so many service times,"""
ARRIVAL_DEVIATIONS = 1
"""and so many deviations of the load that it comes to are put down to chance."""

# Plans
PRESENT_SECONDS = 2
"""A single second scores better, but reads too high where requests finish in step."""
RECENT_SECONDS = 10
MEAN_SECONDS = 60
WIDEST_MARGIN = 5.7
"""In deviations of the load."""
MEMORY_SECONDS = 3600

# Spare pods
SLIVER = 1
"""While none of the allowance is used, no pod is ordered for this share of its slots, or of the load's deviation."""
HEADROOM = 0.3
"""No pod goes unless this share of one, or of the deviation, stays free at the mean load."""
HOLD_STARTUPS = 2
LEAST_HOLD_SECONDS = 10
"""In one hold, what a plan keeps beyond its need falls by a factor of e."""
FADING_HOLDS = 0.9
"""For the real fleet that takes so many if arrivals are random, and in step with how uneven they are."""
LINGERING_DEVIATIONS = 2
"""After one hold, it keeps at most so many deviations of the need."""

# Choosing among the plans
PRICE_OF_LATENESS = 0.1
"""A plan that would have used the whole allowance ranks as if it cost this much more, times `Bursts.risk`,"""
RECURRING_RISK = 1.8
"""which grows by this factor once bursts have come back."""
INDIFFERENCE = 0.01
"""Plans whose costs are about this close are mixed, so that noise does not flip the choice."""
PLAN_ROUNDING = 0.25
"""This share of a pod comes off the mix, since rounding up to whole pods gives it back."""

# The allowance
BUDGET_SECONDS = 3600
"""Late requests count against the allowance for about this long."""
PRIOR_SECONDS = 1400
"""A few early requests say little, so what is not yet seen of this time counts too,"""
PRIOR_LATE = 0.035
"""with this share of its requests late."""
AIMED_SPENDING = 0.6
"""The share of the allowance that we mean to use. The rest is for what nobody foresees."""
STEERING_DEVIATIONS = 0.9
"""How much more margin there is with the allowance used up than with none of it used."""

# Erlang's formula
ERLANG_SLACK = 13
"""It is a guard under the plans, so it may leave this many allowances late while none is used."""
SMALL_LOAD_SLOTS = 0.6
"""Its normal approximation is short by about so many slots, which matters to a small load."""
ERLANG_ROUNDING = 0.15
"""As PLAN_ROUNDING."""
LONG_REQUEST_DEVIATIONS = 0.4
"""The mean of a few long requests is itself uncertain, by up to so much,"""
LONG_REQUEST_SECONDS = 5
"""and by half of that for requests of this length."""

# Queues
CLEARING_STARTUPS = 0.5
"""New pods should clear the queue that they find in so many start-up times."""
CHANCE_DEVIATIONS = 2
"""So much of a high load is not expected to last until they are ready,"""
UNSPENT_DEVIATIONS = 2
"""and so much more while none of the allowance is used."""

# Trends
TREND_SECONDS = 45
TREND_BEGINS_SECONDS = 90
"""The load that a scaler first meets has not risen; it was only unknown."""
TREND_DEVIATIONS = 2
"""A rise within so many is chance."""
TREND_CAUTION = 2
"""The slope that is allowed for, as a multiple of the one that is seen."""

# Bursts
PATIENCE_SECONDS = 300
"""A reserve outlasts a plateau or a lone spike by this long,"""
BURST_PATIENCE_SECONDS = 900
"""and bursts that have come back by this long."""
UNSEEN_BURST = 2
"""After a first short burst, allow for one that is larger by this many times its size."""
SUSTAINED_SECONDS = 60
"""Load that lasts so long is no burst,"""
LINGER_SECONDS = 15
"""nor is what was there so recently,"""
USUAL_DEVIATIONS = 2
"""nor what is within so many deviations of those."""
BURST_RISE = 2
"""A burst begins at this multiple of the sustained load,"""
BURST_END = 0.5
"""and ends at this multiple."""
OUT_OF_KIND = 3
"""A burst so many times the size of any before it is the first of its kind."""
SCATTER_SECONDS = 600
"""How uneven the load is, is judged over about this long."""

# After a restart
RESERVE_RATIO = 2
"""A fleet that is found at so many times the load may have been kept for bursts."""
RESERVE_STARTUPS = 30
"""It stays for so many start-up times, to see whether they come,"""
RESERVE_SECONDS = 600
"""but no longer than this."""
