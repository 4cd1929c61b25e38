"""Small problems of the kinds that people bring. Each has a hand-written `rule` to compare with.

A rule maps one observation and its action mask to an action. Its constants come from a grid search.
"""

import jax
import jax.numpy as jnp

import jaxrl_e2e as rl


def readings(count):
    return rl.Box(-jnp.inf, jnp.inf, (count,))


class Applied(rl.DeviceEnv):
    """An env with a dict for its state, written as `start`, `advance` and `observe`."""

    def legal(self, state):
        return None

    def reset_one(self, key):
        state = jax.tree.map(jnp.float32, self.start(key))
        return state, rl.TimeStep(self.observe(**state), action_mask=self.legal(state))

    def step_one(self, state, action, key):
        state, reward, terminated = self.advance(action, key, **state)
        observation, mask = self.observe(**state), self.legal(state)
        return state, rl.TimeStep(observation, reward, terminated, action_mask=mask)


class Battery(Applied):
    """A week of trading 4 MWh, five minutes a step. The gain comes half a day after the cost."""

    observation_space, action_space, time_limit = readings(4), rl.Box(-1, 1, (1,)), 2016
    STEPS_A_DAY, STEPS_TO_FILL, EFFICIENCY = 288, 48, 0.95

    def start(self, key):
        return dict(charge=0, swing=0, time=jax.random.randint(key, (), 0, self.STEPS_A_DAY))

    def observe(self, charge, swing, time):
        phase = 2 * jnp.pi * time / self.STEPS_A_DAY
        return jnp.array([charge, 50 + 30 * jnp.sin(phase) + swing, jnp.sin(phase), jnp.cos(phase)])

    def advance(self, action, key, charge, swing, time):
        price, filled = (
            self.observe(charge, swing, time)[1],
            charge + action[0] / self.STEPS_TO_FILL,
        )
        stored = jnp.clip(filled, 0, 1) - charge
        from_grid = 4 * stored * self.EFFICIENCY ** -jnp.sign(stored)
        swing = 0.9 * swing + 0.5 * jax.random.normal(key)
        state = dict(charge=charge + stored, swing=swing, time=(time + 1) % self.STEPS_A_DAY)
        return state, -price * from_grid, False

    def rule(self, observation, mask, threshold=0.86):
        season = observation[2:3]
        return 1.0 * (season < -threshold) - 1.0 * (season > threshold)


class Dock(Applied):
    """Come to rest at a port. Only that pays, and thrust costs, so drifting beats random play."""

    observation_space, action_space, time_limit = readings(4), rl.Box(-1, 1, (2,)), 200

    def start(self, key):
        turns, distance = jax.random.uniform(key, (2,), minval=jnp.array([0, 0.7]))
        bearing = jnp.array([jnp.cos(2 * jnp.pi * turns), jnp.sin(2 * jnp.pi * turns)])
        return dict(position=distance * bearing, velocity=jnp.zeros(2))

    def observe(self, position, velocity):
        return jnp.append(position, velocity)

    def advance(self, thrust, key, position, velocity):
        velocity = 0.95 * velocity + thrust / 10
        position = jnp.clip(position + velocity / 10, -1.5, 1.5)
        has_docked = (jnp.hypot(*position) < 0.1) & (jnp.hypot(*velocity) < 0.2)
        reward = 10 * has_docked - 0.03 * thrust @ thrust
        return dict(position=position, velocity=velocity), reward, has_docked

    def rule(self, observation, mask, stiffness=0.1, damping=0.2):
        return jnp.clip(-stiffness * observation[:2] - damping * observation[2:], -1, 1)


class Inventory(Applied):
    """Order cases of ten for tomorrow. Readings are in the hundreds, rewards in thousands."""

    observation_space, action_space, time_limit = readings(4), rl.Discrete(21), 100

    def start(self, key):
        return dict(stock=100, ordered=100, day=jax.random.randint(key, (), 0, 7))

    def observe(self, stock, ordered, day):
        forecasts = 100 + 40 * jnp.sin(2 * jnp.pi / 7 * (day + jnp.arange(2)))
        return jnp.array([stock, ordered, *forecasts])

    def advance(self, cases, key, stock, ordered, day):
        wanted = self.observe(stock, ordered, day)[2] + 20 * jax.random.normal(key)
        sales = jnp.clip(jnp.round(wanted), 0, stock + ordered)
        stock = jnp.minimum(stock + ordered - sales, 500)
        state = dict(stock=stock, ordered=10.0 * cases, day=day + 1)
        return state, 50 * sales - 300 * cases - 3 * stock, False

    def rule(self, observation, mask, reserve=25.0):
        stock, ordered, today, tomorrow = observation
        shortfall = tomorrow + reserve - jnp.maximum(stock + ordered - today, 0)
        return jnp.clip(jnp.round(shortfall / 10), 0, 20).astype(int)


class Thermostat(Applied):
    """Hold a bath at 293.15 K through a slow plate. Readings vary by 0.1, and rewards by 0.001."""

    observation_space, action_space, time_limit = readings(2), rl.Box(-1, 1, (1,)), 200
    SET_POINT = 293.15

    def start(self, key):
        return dict(bath=0.1 * jax.random.normal(key), plate=0)

    def observe(self, bath, plate):
        return self.SET_POINT + jnp.array([bath, plate])

    def advance(self, power, key, bath, plate):
        plate += 0.1 * (0.5 * power[0] - plate)
        bath += 0.05 * (plate - bath) - 0.005 + 0.003 * jax.random.normal(key)
        return dict(bath=bath, plate=plate), -0.1 * bath**2, False

    def rule(self, observation, mask, gain=120.0, damping=11.0):
        bath, plate = observation - self.SET_POINT
        return jnp.clip(0.2 - gain * bath - damping * (plate - 0.1), -1, 1)[None]


class Knapsack(Applied):
    """Load a van from eight parcels. The mask allows those that are left and still fit."""

    observation_space, action_space, time_limit = readings(17), rl.Discrete(8), 8

    def start(self, key):
        values, weights = jax.random.uniform(key, (2, 8), minval=0.1)
        return dict(values=values, weights=weights, room=1.5)

    def observe(self, values, weights, room):
        return jnp.concatenate([values, weights, room[None]])

    def legal(self, state):
        return (state["values"] > 0) & (state["weights"] <= state["room"])

    def advance(self, parcel, key, values, weights, room):
        state = dict(values=values.at[parcel].set(0), weights=weights, room=room - weights[parcel])
        return state, values[parcel], ~self.legal(state).any()

    def rule(self, observation, mask, exponent=0.6):
        return jnp.argmax(mask * observation[:8] / observation[8:16] ** exponent)


class Courier(Applied):
    """Fetch a parcel on a 6 x 6 grid and bring it home. Only that pays, and each move costs."""

    observation_space, action_space, time_limit = readings(5), rl.Discrete(5), 100

    def start(self, key):
        cell = jax.random.randint(key, (), 1, 36)
        return dict(place=jnp.zeros(2), parcel=jnp.array(divmod(cell, 6)), is_loaded=0)

    def observe(self, place, parcel, is_loaded):
        return jnp.array([*place, *parcel, is_loaded])

    def advance(self, move, key, place, parcel, is_loaded):
        place = jnp.clip(place + jnp.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[move], 0, 5)
        is_loaded = jnp.maximum(is_loaded, (place == parcel).all())
        is_home = (is_loaded > 0) & (place == 0).all()
        state = dict(place=place, parcel=parcel, is_loaded=is_loaded)
        return state, is_home - 0.02 * (move > 0), is_home

    def rule(self, observation, mask):
        east, north = observation[2:4] * (1 - observation[4]) - observation[:2]
        return jnp.select([east > 0, east < 0, north > 0], [1, 2, 3], 4)


class Maintenance(Applied):
    """Service a machine before it breaks. Rewards lie near 1,000, and a breakdown is rare."""

    observation_space, action_space, time_limit = readings(2), rl.Discrete(2), 1000

    def start(self, key):
        return dict(wear=0.5 * jax.random.uniform(key), hours=0)

    def observe(self, wear, hours):
        return jnp.array([1e-4 * (1 + wear), hours])  # The vibration, in metres.

    def advance(self, services, key, wear, hours):
        growth, luck = jax.random.uniform(key, (2,))
        breaks = (services == 0) & (luck < 0.05 * wear**4)
        is_new = (services == 1) | breaks
        reward = 1000 - 2 * wear - 20 * services - 200 * breaks
        state = dict(wear=~is_new * (wear + 0.04 * growth), hours=~is_new * (hours + 1))
        return state, reward, False

    def rule(self, observation, mask, limit=0.45):
        return (observation[0] > 1e-4 * (1 + limit)).astype(int)


class Reservoir(Applied):
    """Save the wet season's water for the dry one, over two years. Volumes are near 1e9."""

    observation_space, action_space, time_limit = readings(3), rl.Box(0, 3e7, (1,)), 730
    CAPACITY, MEAN_INFLOW = 1.2e9, 1e7

    def start(self, key):
        return dict(volume=self.CAPACITY / 10, day=jax.random.randint(key, (), 0, 365))

    def observe(self, volume, day):
        phase = 2 * jnp.pi * day / 365
        return jnp.array([volume, jnp.sin(phase), jnp.cos(phase)])

    def advance(self, asked, key, volume, day):
        season, weather = 1 + self.observe(volume, day)[1], 2 * jax.random.uniform(key)
        volume += self.MEAN_INFLOW * season * weather
        released = jnp.minimum(asked[0], volume)
        state = dict(volume=jnp.minimum(volume - released, self.CAPACITY), day=(day + 1) % 365)
        return state, jnp.sqrt(released), False

    def rule(self, observation, mask, base=0.3, share=1.8, seasonal=0.6):
        fill, rising = observation[0] / self.CAPACITY, observation[2]
        return self.MEAN_INFLOW * jnp.maximum(base + share * fill + seasonal * rising, 0)[None]


class Irrigation(Applied):
    """Water a crop for 120 days. Water is paid for at once, and the harvest on the last day."""

    observation_space, action_space, time_limit = readings(3), rl.Discrete(3), 120

    def start(self, key):
        return dict(moisture=jax.random.uniform(key, minval=0.3, maxval=0.7), crop=0, day=0)

    def observe(self, moisture, crop, day):
        return jnp.array([moisture, crop, day])

    def advance(self, water, key, moisture, crop, day):
        rain = 0.2 * jax.random.bernoulli(key, 0.05)
        moisture = jnp.minimum(0.92 * moisture + 0.08 * water + rain, 1)
        crop += jnp.exp(-(((moisture - 0.5) / 0.2) ** 2))
        is_harvest = day + 1 >= self.time_limit
        state = dict(moisture=moisture, crop=crop, day=day + 1)
        return state, is_harvest * crop - 0.5 * water, is_harvest

    def rule(self, observation, mask, dry=0.45):
        return (observation[0] < dry).astype(int)
