io: {weight: 200}
